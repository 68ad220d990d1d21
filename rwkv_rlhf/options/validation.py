"""Checks the types and ranges of options, with pydantic."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.options.dotted import option_types

Options = TypeVar("Options")
_Beta = Annotated[float, Field(ge=0, lt=1)]
Betas = tuple[_Beta, _Beta]


def ranged(default: Any, low: float, high: float | None = None, *, exclusive: bool = False) -> Any:
    """Returns a dataclass field limited to [low, high], or to (low, high] if `exclusive`."""
    limits = {"gt" if exclusive else "ge": low, "le": high, "allow_inf_nan": False}
    return dataclasses.field(default=default, metadata=limits)


def check_values(options: Any, prefix: str = "", strict: bool = False) -> None:
    """Raises UserError for the first option of a wrong type or out of its range."""
    for option in dataclasses.fields(options):
        name, value = prefix + option.name, getattr(options, option.name)
        try:
            if dataclasses.is_dataclass(value):
                check_values(value, f"{name}.", strict)
            else:
                _validator(option).validate_python(value, strict=strict)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].replace("Input should", "It must")
            raise UserError(f"{name} cannot be {value!r:.80}. {cause}.") from None


def from_keywords(options_class: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Builds and validates an options dataclass from keyword arguments.

    Unlike the command-line parser, it is quick enough to run on every call of the Python API.
    """
    types, values = option_types(options_class), {}
    for name, value in keywords.items():
        if name not in types:
            known = ", ".join(types)
            raise UserError(f"There is no option {name}.{did_you_mean(name, types)} Use: {known}.")
        if types[name] == list[str] and isinstance(value, str):
            value = [value]
        values[name] = list(value) if isinstance(value, tuple) else value
    check_values(options := options_class(**values), strict=True)
    return options


@cache
def _validator(option: dataclasses.Field[Any]) -> TypeAdapter[Any]:
    constrained: Any = Annotated[option.type, Field(**option.metadata)]
    return TypeAdapter(constrained)

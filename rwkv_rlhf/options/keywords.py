"""Reads a group of options from a Python call's keyword arguments."""

from collections.abc import Mapping
from typing import Any, TypeVar

from beartype import BeartypeConf
from beartype.door import is_bearable

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.options.dotted import option_types
from rwkv_rlhf.options.ranges import check_ranges

Options = TypeVar("Options")
_INT_IS_A_FLOAT = BeartypeConf(is_pep484_tower=True)


def from_keywords(options_class: type[Options], keywords: Mapping[str, Any]) -> Options:
    """Checks names, types and ranges. Unlike `parse`, it is quick enough for every call."""
    types, values = option_types(options_class), {}
    for name, value in keywords.items():
        if name not in types:
            raise UserError(
                f"There is no option {name}.{did_you_mean(name, types)} "
                f"There are: {', '.join(types)}."
            )
        if types[name] == list[str] and isinstance(value, str):
            value = [value]
        values[name] = list(value) if isinstance(value, tuple) else value
        if not is_bearable(values[name], types[name], conf=_INT_IS_A_FLOAT):
            expected = types[name].__name__ if type(types[name]) is type else types[name]
            raise UserError(f"{name} cannot be {value!r:.80}. It takes: {expected}.")
    check_ranges(options := options_class(**values))
    return options

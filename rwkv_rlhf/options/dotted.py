"""Reads and replaces nested options by their dotted names, such as `optim.lr`."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from typing import Any, TypeVar

Options = TypeVar("Options")


def option_types(options_class: Any, prefix: str = "") -> dict[str, Any]:
    """Returns the type of each option and each group of options, by dotted name."""
    types = {}
    for field in fields(options_class):
        types[prefix + field.name] = field.type
        if is_dataclass(field.type):
            types |= option_types(field.type, f"{prefix}{field.name}.")
    return types


def flatten(
    config: Mapping[Any, Any], types: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Converts a config with nested or dotted keys into a flat dict keyed by dotted name."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        # A group is None if all its lines are comments.
        if is_dataclass(types.get(name)) and isinstance(value, Mapping | None):
            flat |= flatten(value or {}, types, f"{name}.")
        else:
            flat[name] = value
    return flat


def get_option(options: object, name: str) -> Any:
    """Returns the value of the option with this dotted name."""
    return reduce(getattr, name.split("."), options)


def replace_options(options: Options, changes: Mapping[str, Any]) -> Options:
    """Returns a copy of `options` with `changes` applied, which are keyed by dotted name."""
    changed: Any = options
    for name, value in changes.items():
        group, _, rest = name.partition(".")
        new = replace_options(getattr(changed, group), {rest: value}) if rest else value
        changed = replace(changed, **{group: new})
    return changed  # type: ignore[no-any-return]


def as_list(value: Any) -> list[Any]:
    """Returns an option's value as a list: empty for None, and one item for a single value."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]

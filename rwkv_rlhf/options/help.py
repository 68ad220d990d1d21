"""Writes a command's `--help` from its dataclass, with the options that most runs need first."""

import json
import shutil
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from docstring_parser import parse_from_object

_INDENT = 6


class OptionHelp(NamedTuple):
    """What the help and the reference page say about one option."""

    name: str
    group: str  # the first line of the docstring of the dataclass that holds it
    default: str | None  # empty if the option is unset by default, and None if it is required
    description: str
    choices: list[str]
    highest: float | None


def describe_options(options_class: Any, prefix: str = "") -> Iterator[OptionHelp]:
    """Yields every option in the order of its dataclass, with those of nested groups."""
    for option in fields(options_class):
        name, factory = prefix + option.name, option.default_factory
        if is_dataclass(option.type):
            yield from describe_options(option.type, f"{name}.")
            continue
        value = option.default if factory is MISSING else factory()
        if value is MISSING or value in (None, [], {}):
            default = None if value is MISSING else ""
        else:
            default = value if value and isinstance(value, str) else json.dumps(value)
        group = options_class.__doc__.splitlines()[0] if prefix else "Other options."
        description, choices = _docstrings(options_class)[option.name], _choices(option.type)
        yield OptionHelp(name, group, default, description, choices, option.metadata.get("le"))


def format_help(command: str, options_class: Any) -> str:
    """Returns the text of `--help`. Required options and the class's `main_options` come first."""
    main = getattr(options_class, "main_options", ())
    options = list(describe_options(options_class))
    first = [x for x in options if x.default is None] + [
        x for n in main for x in options if x.name == n
    ]
    sections = {"Main options.": list(map(_entry, first))}
    sections["Main options."].append(
        _wrapped("--config FILE", "A YAML file of options. Later flags override it.")
    )
    for option in sorted(options, key=lambda option: "." in option.name):
        if option not in first:
            sections.setdefault(option.group, []).append(_entry(option))
    sections.setdefault("Other options.", []).extend(
        [
            _wrapped("--print_config", "Print all options as YAML, and exit."),
            _wrapped("-h, --help", "Print this text, and exit."),
        ]
    )
    parts = [f"usage: rwkv-rlhf {command} [--config FILE] [options]", options_class.__doc__]
    parts += ["\n".join([f"{x.removesuffix('.')}:", *lines]) for x, lines in sections.items()]
    return "\n\n".join(parts)


def _entry(option: OptionHelp) -> str:
    choices = f" {'|'.join(option.choices)}" if len(option.choices) > 1 else ""
    note = (
        " Required."
        if option.default is None
        else option.default and f" Default: {option.default}."
    )
    return _wrapped(f"--{option.name}{choices}", option.description + note)


def _wrapped(flag: str, text: str) -> str:
    width = min(shutil.get_terminal_size().columns, 100) - _INDENT
    return f"  {flag}\n" + textwrap.indent(textwrap.fill(text, max(width, 20)), " " * _INDENT)


@cache
def _docstrings(options_class: type) -> dict[str, str]:
    classes = filter(is_dataclass, reversed(options_class.__mro__))
    found = (entry for one in classes for entry in parse_from_object(one).params)
    return {entry.arg_name: " ".join((entry.description or "").split()) for entry in found}


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return list(map(str, get_args(kind)))
    return [choice for part in get_args(kind) for choice in _choices(part)]

"""Writes reference.md from the dataclasses of options: python docs/make_reference.py"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from docstring_parser import parse_from_object

from rwkv_rlhf.cli.commands import command_options
from rwkv_rlhf.methods import METHODS

PATH = Path(__file__).with_name("reference.md")
HEADER = """# Options reference

<!-- Written by make_reference.py. Edit the docstrings of the options, and run it again. -->

Each is a flag, such as `--optim.lr 1e-5`, and a key of a `--config` file.
[Options and runs](options.md) says how they combine.
"Training" is {methods}.
"""


@cache
def descriptions(options_class: type) -> dict[str, str]:
    """Each field's docstring, also of the inherited ones."""
    classes = filter(is_dataclass, reversed(options_class.__mro__))
    found = (entry for one in classes for entry in parse_from_object(one).params)
    return {entry.arg_name: " ".join(entry.description.split()) for entry in found}


def choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in choices(part)]


def row(name: str, option: Field, description: str) -> str:
    default = option.default if option.default_factory is MISSING else option.default_factory()
    if default is MISSING:
        shown = "Required"
    elif default in (None, [], {}):
        shown = ""
    else:
        shown = f"`{default if default and isinstance(default, str) else json.dumps(default)}`"
    text = description.replace("|", r"\|").replace("<", "&lt;").replace("*", r"\*")
    if len(values := choices(option.type)) > 1:
        text += f" Choices: {', '.join(f'`{value}`' for value in values)}."
    if "range" in option.metadata and option.metadata["range"][1] < float("inf"):
        text += f" At most {option.metadata['range'][1]:,}."
    return f"| `{name}` | {shown} | {text} |"


def rows(options_class: type, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each option's group, and its line of a table."""
    for option in fields(options_class):
        name = prefix + option.name
        if is_dataclass(option.type):
            yield from rows(option.type, f"{name}.")
        else:
            description = descriptions(options_class)[option.name]
            yield prefix.partition(".")[0], row(name, option, description)


def listed(commands: tuple[str, ...]) -> str:
    trains = set(commands).issuperset(METHODS)
    names = [f"`{name}`" for name in commands if not (trains and name in METHODS)]
    return ", ".join(["training"] * trains + names)


def reference() -> str:
    sections = defaultdict(lambda: defaultdict(list))
    for command, options_class in command_options().items():
        for group, line in rows(options_class):
            own = "Every training command" if command in METHODS else f"`rwkv-rlhf {command}`"
            sections[f"`{group}.*`" if group else own][line].append(command)
    parts = [HEADER.format(methods=", ".join(f"`{name}`" for name in METHODS))]
    for title in sorted(sections, key=lambda title: title.startswith("`rwkv-rlhf")):
        parts.append(f"## {title}\n")
        tables = defaultdict(list)
        for line, commands in sections[title].items():
            tables[tuple(commands)].append(line)
        for commands, lines in tables.items():
            if title.endswith(".*`"):
                parts.append(f"For {listed(commands)}:\n")
            parts.append("\n".join(["| Option | Default | Meaning |", "|---|---|---|", *lines, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    PATH.write_text(reference())

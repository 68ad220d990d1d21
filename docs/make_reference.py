"""Writes reference.md from the dataclasses of options: python docs/make_reference.py"""

from collections import defaultdict
from pathlib import Path

from rwkv_rlhf.cli.commands import command_options
from rwkv_rlhf.methods import METHODS
from rwkv_rlhf.options.help import OptionHelp, describe_options

PATH = Path(__file__).with_name("reference.md")
HEADER = """# Options reference

<!-- Written by make_reference.py. Edit the docstrings of the options, and run it again. -->

Each is a flag, such as `--optim.lr 1e-5`, and a key of a `--config` file.
[Options and runs](options.md) says how they combine.
"Training" is {methods}.
"""


def row(option: OptionHelp) -> str:
    shown = "Required" if option.default is None else option.default and f"`{option.default}`"
    text = option.description.replace("|", r"\|").replace("<", "&lt;").replace("*", r"\*")
    if len(option.choices) > 1:
        text += f" Choices: {', '.join(f'`{value}`' for value in option.choices)}."
    if option.highest is not None:
        text += f" At most {option.highest:,}."
    return f"| `{option.name}` | {shown} | {text} |"


def listed(commands: tuple[str, ...]) -> str:
    trains = set(commands).issuperset(METHODS)
    names = [f"`{name}`" for name in commands if not (trains and name in METHODS)]
    return ", ".join(["training"] * trains + names)


def reference() -> str:
    sections = defaultdict(lambda: defaultdict(list))
    for command, options_class in command_options().items():
        for option in describe_options(options_class):
            group, line = option.name.rpartition(".")[0].partition(".")[0], row(option)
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
    PATH.write_text(reference(), encoding="utf-8")

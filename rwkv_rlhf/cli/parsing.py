"""Reads a command's options from flags and config files."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from rwkv_rlhf import bundled
from rwkv_rlhf.errors import UserError, did_you_mean, first_line
from rwkv_rlhf.options.ranges import check_ranges

Options = TypeVar("Options")


class _Loader(yaml.SafeLoader):
    """YAML's own would let a repeated key replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                problem = f"{key.value} is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def names(arguments: Sequence[str]) -> set[str]:
    """The options that the arguments name."""
    flags = ["--help" if each == "-h" else each for each in arguments]
    return {match[1] for each in flags if (match := re.match(r"--([\w.-]+)\+?(=|$)", each))}


def with_files(arguments: Sequence[str]) -> list[str]:
    """An argument that is no flag's value names training data."""
    named, takes_value = [], False
    for each in arguments:
        is_flag = each.startswith("-")
        named.append(each if is_flag or takes_value else f"--data.train={each}")
        takes_value = is_flag and "=" not in each and each != "--json"
    return named


def parse(command: str, kind: type[Options], arguments: Sequence[str]) -> Options:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(
        prog=f"rwkv-rlhf {command}",
        usage="%(prog)s [--config FILE] [options]",
        description=kind.__doc__,
        exit_on_error=False,
    )
    parser.add_argument("--config", action="config", help="A YAML file. Later flags win over it.")
    parser.add_class_arguments(kind, as_group=False)
    types = dict(_types(kind))
    if types.get("data") == list[str]:  # so that a message about data.columns holds here too
        arguments = [re.sub(r"^--data\.", "--", each) for each in arguments]
    _refuse_unknown(names(arguments) - {"config", "print_config", "help"}, types, "")
    try:
        values = parser.instantiate(parser.parse_args(list(_prepared(arguments, types)))).as_dict()
    except ArgumentError as error:
        raise UserError(_plain(str(error), types)) from error
    values.pop("config", None)
    options = kind(**values)
    check_ranges(options)
    return options


def _types(kind: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for each in fields(kind):
        yield prefix + each.name, each.type
        if is_dataclass(each.type):
            yield from _types(each.type, f"{prefix}{each.name}.")


def _prepared(arguments: Sequence[str], types: Mapping[str, Any]) -> Iterator[str]:
    """Checks each config file, lets a bare boolean mean true, and gathers repeated text flags."""
    rest = list(arguments)
    lists: dict[str, list[str]] = {}
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        kind = types.get(flag[2:])
        if flag == "--config" and (equals or rest):
            yield from (flag, _config(value if equals else rest.pop(0), types))
        elif kind == list[str] and (equals or rest):  # kept from YAML, where 007 is a number
            lists.setdefault(flag, []).extend(_texts(flag, value if equals else rest.pop(0)))
        elif kind is bool and not equals and (not rest or rest[0].startswith("--")):
            yield f"{flag}=true"
        else:
            yield flag + equals + value
    for flag, values in lists.items():
        yield f"{flag}={json.dumps(values, ensure_ascii=False)}"


def _texts(flag: str, value: str) -> list[str]:
    """One text, or a JSON list of them. A response is always taken as it is."""
    if flag != "--response":
        with suppress(ValueError):
            parsed = json.loads(value)
            if parsed is None or (isinstance(parsed, list) and all(type(x) is str for x in parsed)):
                return parsed or []
    return [value]


def _config(source: str, types: Mapping[str, Any]) -> str:
    path = bundled.resolve(source)
    if not path.is_file():
        shipped = sorted(bundled.PREFIX + x.name for x in bundled.folder("configs").glob("*.yaml"))
        raise UserError(f"There is no config file {source}. These ship: {', '.join(shipped)}.")
    try:
        config = yaml.load(path.read_bytes(), _Loader)  # as bytes, so a byte-order mark counts
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = (
            f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else first_line(error)
        )
        raise UserError(f"{source} is not valid YAML: {cause}.") from error
    if not isinstance(config, dict):
        raise UserError(f"{source} must hold options, such as `data: {{train: pairs.jsonl}}`.")
    _refuse_unknown(set(_keys(config, types)), types, f" in {source}")
    return yaml.safe_dump(_listed(config, types))


def _listed(value: Any, types: Mapping[str, Any], name: str = "") -> Any:
    """One text may stand for a list of them, and null for none."""
    if isinstance(value, dict):
        return {key: _listed(x, types, f"{name}.{key}".lstrip(".")) for key, x in value.items()}
    if value is None and is_dataclass(types.get(name)):  # all its lines are comments
        return {}
    if types.get(name) == list[str] and not isinstance(value, list):
        return [] if value is None else [value]
    return value


def _keys(config: Mapping[Any, Any], types: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        yield (name := f"{prefix}{key}")
        if isinstance(value, dict) and is_dataclass(types.get(name)):
            yield from _keys(value, types, f"{name}.")


def _refuse_unknown(given: set[str], types: Mapping[str, Any], where: str) -> None:
    for name in sorted(given - types.keys()):
        same_end = [each for each in types if each.rpartition(".")[2] == name.rpartition(".")[2]]
        hint = f" Did you mean {' or '.join(same_end)}?" if same_end else did_you_mean(name, types)
        raise UserError(f"There is no option {name}{where}.{hint} --help lists them all.")


def _plain(message: str, types: Mapping[str, Any]) -> str:
    """The parser's account of a value of the wrong type runs to many lines."""
    named = [name for name in re.findall(r'key "([\w.]+)"', message) if name in types]
    value = re.search(r"(?:Given|Got) value: (.*)", message)
    if not (named and value):
        return " ".join(message.split())
    kind = types[named[-1]]
    expected = re.sub(r"typing\.", "", kind.__name__ if type(kind) is type else str(kind))
    return f"{named[-1]} cannot be {value[1]}. It takes: {expected}."

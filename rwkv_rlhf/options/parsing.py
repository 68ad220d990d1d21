"""Reads a command's options from flags and config files."""

import io
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from copy import copy
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar, cast

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.options.config_file import TOO_DEEP, parse_yaml, read_config_file
from rwkv_rlhf.options.data_sources import DataSource, parse_sources
from rwkv_rlhf.options.dotted import as_list, flatten, option_types
from rwkv_rlhf.options.help import format_help
from rwkv_rlhf.options.trl import trl_hint
from rwkv_rlhf.options.validation import check_values
from rwkv_rlhf.redaction import hide_in_source

Options = TypeVar("Options")
_INDEXED_PATH = re.compile(r"(?<=: )[\w.]+\[[\w.\[\]*-]+(?=\s*[,}])")
_MAPPING_OR_LIST = re.compile(r"\s*(\{.*:.*|\[\s*\{.*|\[.*\]\s*)", re.DOTALL)


def flag_names(arguments: Sequence[str]) -> set[str]:
    """Returns the names of the options that appear as flags in the command-line arguments."""
    flags = ["--help" if argument == "-h" else argument for argument in arguments]
    return {match[1] for flag in flags if (match := re.match(r"--([\w.-]+)\+?(=|$)", flag))}


def given_names(options_class: type, arguments: Sequence[str]) -> set[str]:
    """Returns the names of the options that the arguments set, by flags or in config files."""
    types, names = option_types(options_class), flag_names(arguments)
    words = [word for argument in arguments for word in argument.split("=", 1)]
    for flag, source in pairwise(words):
        if flag == "--config":
            names |= flatten(read_config_file(source), types).keys()
    return names


def parse(
    command: str,
    options_class: type[Options],
    arguments: Sequence[str],
    defaults: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Options:
    """Parses command-line arguments into a validated instance of `options_class`.

    `arguments` take precedence over `defaults`, and `overrides` over both. `defaults` and
    `overrides` have nested or dotted keys, like a config file. `--help` prints the help and exits.
    """
    if "help" in flag_names(arguments):
        print(format_help(command, options_class))
        sys.exit(0)
    # The cached parser is copied, since it would remember a --print_config flag.
    parser = copy(_build_parser(cast(type, options_class)))
    types = option_types(options_class)
    if types.get("data") == list[str]:  # accept --data.columns too, as error messages suggest it
        arguments = [re.sub(r"^--data\.", "--", argument) for argument in arguments]
    _refuse_unknown(flag_names(arguments) - {"config", "print_config"}, types, "")
    before, after = (
        ["--config", _to_yaml(layer, types, "")] if layer else [] for layer in (defaults, overrides)
    )
    try:
        with _printing_no_secrets(any(x.startswith("--print_config") for x in arguments)):
            parsed = parser.parse_args([*before, *_prepared(arguments, types), *after])
        values = parser.instantiate(parsed).as_dict()
    except ArgumentError as error:
        raise UserError(_short_message(hide_in_source(str(error)), types)) from None
    except RecursionError:
        raise UserError(f"An option's value cannot be read: {TOO_DEEP}.") from None
    values.pop("config", None)
    options = options_class(**values)
    check_values(options)
    return options


@contextmanager
def _printing_no_secrets(prints_config: bool) -> Iterator[None]:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed) if prints_config else nullcontext():
            yield
    finally:
        print(hide_in_source(printed.getvalue()), end="")


@cache
def _build_parser(options_class: type) -> ArgumentParser:
    """Builds the argument parser. It is cached, since resuming parses up to three times."""
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(options_class, as_group=False)
    return parser


def _prepared(arguments: Sequence[str], types: Mapping[str, Any]) -> Iterator[str]:
    """Yields the arguments in the form that jsonargparse needs.

    Config files are checked and inlined, a boolean flag without a value becomes true, and the
    repeats of a flag that takes a list of strings or of data sources are merged into one list.
    """
    rest = list(arguments)
    lists: dict[str, list[Any]] = {}
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        kind = types.get(flag[2:])
        if flag == "--config" and (equals or rest):
            source = value if equals else rest.pop(0)
            yield from (flag, _to_yaml(read_config_file(source), types, f" in {source}"))
        elif kind == list[str] and (equals or rest):  # YAML would read 007 as a number
            lists.setdefault(flag, []).extend(_texts(flag, value if equals else rest.pop(0)))
        elif kind == list[DataSource] and (equals or rest):
            lists.setdefault(flag, []).extend(_sources(flag, value if equals else rest.pop(0)))
        elif flag.endswith("columns") and (equals or rest):  # YAML would end a path at its bracket
            yield f"{flag}={_INDEXED_PATH.sub(_quoted_path, value if equals else rest.pop(0))}"
        elif kind in (bool, bool | None) and not equals and (not rest or rest[0].startswith("--")):
            yield f"{flag}=true"
        else:
            yield flag + equals + value
    for flag, values in lists.items():
        if types[flag[2:]] == list[DataSource]:
            parse_sources(values, flag[2:])  # jsonargparse would take a bad list for one path
        yield f"{flag}={json.dumps(values, ensure_ascii=False)}"


def _quoted_path(found: re.Match[str]) -> str:
    return json.dumps(found[0])


def _texts(flag: str, value: str) -> list[str]:
    """Parses a flag's value as one string or a JSON list of strings. `--response` is literal."""
    if flag != "--response":
        with suppress(ValueError):
            parsed = json.loads(value)
            if parsed is None or (
                isinstance(parsed, list) and all(type(item) is str for item in parsed)
            ):
                return parsed or []
    return [value]


def _sources(flag: str, value: str) -> list[Any]:
    """Parses a flag's value as a path, or as a data source or a list of them in YAML or JSON."""
    if not _MAPPING_OR_LIST.fullmatch(value):
        return _texts(flag, value)
    with suppress(ValueError):  # YAML misreads some JSON, such as the escapes of an emoji
        return as_list(json.loads(value))
    return as_list(parse_yaml(_INDEXED_PATH.sub(_quoted_path, value), f"The value of {flag}"))


def _to_yaml(config: Mapping[str, Any], types: Mapping[str, Any], where: str) -> str:
    flat = flatten(config, types)
    _refuse_unknown(set(flat), types, where)
    for name, value in flat.items():
        # A single item stands for a list of one, and null for an empty list.
        if types[name] in (list[str], list[DataSource]) and not isinstance(value, list):
            flat[name] = [] if value is None else [value]
        if types[name] == list[DataSource]:
            parse_sources(flat[name], name)  # its messages are clearer than jsonargparse's
    return yaml.safe_dump(flat)


def _refuse_unknown(given: set[str], types: Mapping[str, Any], where: str) -> None:
    for name in sorted(given - types.keys()):
        last = name.rpartition(".")[2]
        same_end = [option for option in types if option.rpartition(".")[2] == last]
        hint = trl_hint(last, types) or (
            f" Did you mean {' or '.join(same_end)}?" if same_end else did_you_mean(name, types)
        )
        raise UserError(f"There is no option {name}{where}.{hint} --help lists them all.")


def _short_message(message: str, types: Mapping[str, Any]) -> str:
    """Shortens the parser's multi-line error about a value of the wrong type to one line."""
    named = [name for name in re.findall(r'key "([\w.]+)"', message) if name in types]
    value = re.search(r"(?:Given|Got) value: (.*)", message)
    if not (named and value):
        return " ".join(message.split())
    kind = types[named[-1]]
    expected = re.sub(r"typing\.", "", kind.__name__ if type(kind) is type else str(kind))
    return f"{named[-1]} cannot be {value[1][:80]}. It takes: {expected}."

"""Suggests values of `data.columns` from column names. The guesses are only used in messages."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.schemas.columns import ROLES
from rwkv_rlhf.data.schemas.fields import Fields

_REPLY = "response|reply|replies|answer|completion|output|generation|prediction|candidate|solution"
# A column's guessed role is the first one whose pattern matches its name.
_PATTERNS = {
    "score": "score|rating|reward|stars|helpfulness|correctness|quality|grade",
    "label": "label|preference|choice|vote|^winner$",
    "rejected": "worse|worst|bad|los(er|ing)|reject|negative|(non|dis|less|not)prefer",
    "chosen": "better|best|good|winn(er|ing)|prefer|chosen|accept|positive",
    "first": f"({_REPLY}|text|summary|model)(a|1)$|^left",
    "second": f"({_REPLY}|text|summary|model)(b|2)$|^right",
    "response": _REPLY,
    "prompt": "prompt|question|query|instruction|ask|input",
}
_ALIASES = {
    normalize_name(name): role
    for role, names in reversed(ROLES.items())
    if role != "thumbs"  # whose names, such as good, may as well be a response's
    for name in names.split()
}
_LABEL_NAME = re.compile("labels?$|feedback|thumb|vote|verdict|judge?ment|liked?$|correct$")
_SCHEMAS = (
    "chosen rejected",
    "first second label",
    "first second probability",
    "responses scores",
    "response score",
    "response",
)


def columns_option(columns: Mapping[str, Any]) -> str:
    """Formats a `--data.columns` option with this mapping, quoted for pasting into a shell."""
    return mapping_option("columns", columns)


def mapping_option(name: str, mapping: Mapping[Any, Any]) -> str:
    """Formats a `--data.NAME` option with this mapping, quoted for pasting into a shell."""

    def written(value: Any) -> str:
        is_plain = re.fullmatch(r"\w[\w .-]*", str(value)) and yaml.safe_load(str(value)) == value
        return (
            value if is_plain and isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        )

    entries = ", ".join(f"{written(key)}: {written(value)}" for key, value in mapping.items())
    return f"--data.{name} {shlex.quote('{' + entries + '}')}"


def suggest_option(row: Fields, responses: int = 1) -> str | None:
    """Returns a `--data.columns` option that the row's column names hint at, or None.

    With the option, the row would have at least `responses` responses (1 or 2).
    """
    guesses: dict[str, str] = {}
    taken = {name for role, name in row.names.items() if role != "thumbs"}
    for path, name, value in _leaves(row.row):
        role = _guess_role(name, value)
        if role and role not in row.names and path not in taken:
            guesses.setdefault(role, path)
    known = row.names.keys() | guesses.keys()
    for schema in _SCHEMAS[: None if responses < 2 else -1]:
        if known >= set(roles := schema.split()) and not guesses.keys().isdisjoint(roles):
            has_prompt = not row.names.keys().isdisjoint(("instruction", "input", "messages"))
            wanted = [*([] if has_prompt else ["prompt"]), *roles]
            given = row.options.columns
            return columns_option(
                given | {role: guesses[role] for role in wanted if role in guesses}
            )
    return None


def rating_columns(row: Fields) -> list[str]:
    """Returns the unused columns that hold a number and whose names hint at a rating."""
    return [
        name
        for name, value in row.row.items()
        if name not in row.read and _guess_role(name, value) == "score"
    ]


def flag_columns(row: Fields) -> list[str]:
    """Returns the columns that hold true or false, or whose names hint at a label."""
    return [
        name
        for name, value in row.row.items()
        if str(value).lower() in ("true", "false") or _LABEL_NAME.search(normalize_name(name))
    ]


def _guess_role(name: str, value: Any) -> str | None:
    is_number = re.fullmatch(r"-?\d+([.,]\d+)?", str(value)[:32]) is not None
    is_texts = isinstance(value, list) and all(isinstance(item, str) for item in value)
    name = normalize_name(name)
    matches = (role for role, pattern in _PATTERNS.items() if re.search(pattern, name))
    role = _ALIASES.get(name) or next(matches, None)
    if role == "score" and not is_number:
        return "scores" if isinstance(value, list) and not is_texts else None
    if role in ("chosen", "rejected") and is_number:
        return None
    return "responses" if role == "response" and is_texts else role


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yields the JMESPath, the key and the value of each nested value, down to the third level."""
    for name, value in values.items():
        step = (
            name if name.isascii() and name.isidentifier() else json.dumps(name, ensure_ascii=False)
        )
        if isinstance(value, Mapping) and prefix.count(".") < 2:
            yield from _leaves(value, f"{prefix}{step}.")
        else:
            yield prefix + step if prefix else name, name, value

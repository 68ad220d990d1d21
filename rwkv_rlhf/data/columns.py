"""Which column plays which role, and how a cell is read."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import Text, as_text
from rwkv_rlhf.text.messages import MEDIA, is_message

_SIDES = "response{0} answer{0} output{0} completion{0} text{0} reply{0}"
# Each role's names, the likeliest first. Case, spaces and underscores do not count.
ROLES = {
    "prompt": "prompt question query context",
    "instruction": "instruction",
    "input": "input",
    "system": "system system_prompt",
    "history": "history",
    "messages": "messages conversations conversation",
    "text": "text",
    "chosen": "chosen preferred chosen_messages chosen_response",
    "rejected": "rejected reject alternate rejected_messages rejected_response",
    "margin": "margin",
    "probability": "probability",
    "response": "response completion output answer",
    "score": "score rating reward",
    "responses": "responses completions answers outputs",
    "scores": "scores ratings rewards",
    "ranking": "ranking",
    "first": "first " + " ".join(map(_SIDES.format, "a01")),
    "second": "second " + " ".join(map(_SIDES.format, "b21")),
    "first_score": "first_score score_a score0 score1",
    "second_score": "second_score score_b score2 score1",
    "label": "label winner preference choice better_response_id",
}
_THIRD = " ".join(map(_SIDES.format, "abc0123"))  # any that the two sides leave over
_SOUND = re.compile(r"[\W_]+")
# The end of an item, and the space that numpy writes in place of a comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.}\]])(\s+(?=['"{\[\d-]))?""")
_ROLE = re.compile(r"""['"]role['"]: ['"](system|user|assistant)""")


def normalize_name(name: object) -> str:
    """Case, spaces and underscores in a column's name do not count."""
    return _SOUND.sub("", str(name).lower())


_KNOWN = {normalize_name(name) for names in ROLES.values() for name in names.split()}


def count_known_columns(cells: Iterable[str], options: ReadOptions) -> int:
    """How much a row looks like a header."""
    return len(
        set(map(normalize_name, cells))
        & (_KNOWN | set(map(normalize_name, options.columns.values())))
    )


def check_roles(options: ReadOptions) -> None:
    """Raises UserError if `data.columns` names a role that does not exist."""
    for role in options.columns.keys() - ROLES.keys():
        raise UserError(
            f"data.columns maps roles to columns, and {role} is no role."
            f"{did_you_mean(role, ROLES)} There are: {', '.join(ROLES)}."
        )
    if len(set(map(type, options.columns.values()))) > 1:
        raise UserError("data.columns takes names, or numbers for a file with no header; not both.")


@lru_cache(maxsize=256)
def _resolve(columns: tuple[str, ...], given: tuple[tuple[str, Any], ...]) -> dict[str, str]:
    free: dict[str, list[str]] = {}
    for column in columns:
        free.setdefault(normalize_name(column), []).append(column)
    found = {}
    for role, name in given:
        if normalize_name(name) not in free:
            raise UserError(
                f"data.columns names {name}, and the columns are {format_columns(columns)}"
            )
        found[role] = free.pop(normalize_name(name))
    for role, names in (ROLES | {"third": _THIRD} | {kind: kind for kind in MEDIA}).items():
        name = next((alias for alias in map(normalize_name, names.split()) if alias in free), "")
        if name and role not in found:
            found[role] = free.pop(name)
    for twins in found.values():
        if len(twins) > 1:
            raise UserError(f"the columns {format_columns(twins)} have the same name; rename one")
    return {role: name for role, (name,) in found.items()}


def format_columns(columns: Iterable[str]) -> str:
    """The first few names, for a message."""
    return join_first([f"{name!r:.30}" for name in columns], 12)


class Fields:
    """A row, by role."""

    def __init__(self, row: Mapping[str, Any], options: ReadOptions) -> None:
        self.row, self.options = row, options
        self.names = _resolve(tuple(row), tuple(options.columns.items()))
        self.read: set[str] = set()  # the columns that were looked at
        for kind in MEDIA & self.names.keys():
            if self.get(kind) not in (None, "[]"):
                raise UserError(f"it has {kind}, and only text can be trained on")

    def get(self, role: str) -> Any:
        """None if the column is absent or the cell empty."""
        if role not in self.names:
            return None
        self.read.add(name := self.names[role])
        return None if self.row[name] == [] else self.row[name]

    def is_named(self, role: str) -> bool:
        """By the user."""
        return role in self.options.columns

    def value(self, role: str) -> Any:
        """The cell of that role. Raises UserError if it is empty."""
        if (value := self.get(role)) is None:
            raise UserError(f"{self.names[role]} is empty")
        return value

    def text(self, role: str, value: Any = None) -> Text:
        """The cell, or `value` from within it, as text or messages."""
        value = self.value(role) if value is None else value
        try:
            if isinstance(value, str) and value.startswith(("[{", "{")):
                value = _messages_in(value)
            return as_text(str(value) if type(value) in (int, float) and value == value else value)
        except UserError as error:
            raise UserError(f"in {self.names[role]}, {error}") from None

    def items(self, role: str) -> list[Any]:
        """The cell as a list."""
        value = self.value(role)
        if not isinstance(held := _unquoted(value) if isinstance(value, str) else value, list):
            raise UserError(f"{self.names[role]} must be a list, and is {value!r:.40}")
        if not held:
            raise UserError(f"{self.names[role]} is empty")
        return held

    def number(self, role: str, value: Any = None) -> float:
        """The cell, or `value` from within it, as a number."""
        value = self.value(role) if value is None else value
        value = unicodedata.normalize("NFKC", value) if isinstance(value, str) else value
        if isinstance(value, str) and re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
            raise UserError(
                f"the comma in {value.strip()} may mark decimals or thousands; use a point"
            )
        with suppress(TypeError, ValueError, OverflowError):
            written = (
                value.replace(",", ".").replace("\u2212", "-") if isinstance(value, str) else value
            )
            if math.isfinite(number := float(written)):
                return number
        raise UserError(f"{self.names[role]} must be a number, and is {value!r:.40}")


def _messages_in(cell: str) -> Any:
    """A table's cell may hold messages. Any other JSON is text."""
    held = _unquoted(cell)
    if isinstance(held, str) and cell.startswith("[{") and _ROLE.search(cell):
        raise UserError("the messages are cut off or garbled; save them as JSON")
    turns = held if isinstance(held, list) else [held]
    return turns if any(map(is_message, turns)) else cell


def _unquoted(text: str) -> Any:
    """What JSON, or pandas by way of `repr`, has written into a cell."""

    def from_repr(text: str) -> Any:
        return ast.literal_eval(_ITEM.sub(lambda found: found[1] + "," * bool(found[2]), text))

    for parse in (json.loads, from_repr):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text

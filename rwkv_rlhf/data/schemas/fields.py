"""Gives access to a row's cells by role, whatever the columns are named."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rwkv_rlhf.data.files.cells import messages_in, normalize_name, parse_cell
from rwkv_rlhf.data.schemas.columns import resolve_columns
from rwkv_rlhf.data.schemas.layouts import find_layout
from rwkv_rlhf.data.schemas.paths import search
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import Text, as_text
from rwkv_rlhf.text.message_formats import OTHER_MEDIA


class Fields:
    """A row whose cells are looked up by role, such as `prompt`.

    It tracks which columns are used.
    """

    def __init__(
        self, row: Mapping[str, Any], options: ReadOptions, is_table: bool = False
    ) -> None:
        """Finds the row's layout and roles. With `is_table`, every cell is text, even a list."""
        self.is_table, self.notes = is_table, Counter[str]()  # for the report on the file
        self.original, self.options = row, options
        self.layout, row = find_layout(row)
        self.read: set[str] = set()  # the columns that were looked at
        if self.layout and self.layout.lifted:
            row = {**row[self.layout.lifted], **row}
            self.read.add(self.layout.lifted)
        self.row = row
        self.names, self._paths, self.labels = resolve_columns(row, options, self.layout)
        self._fall_back_to_answer()
        for kind in OTHER_MEDIA & self.names.keys():
            if self.get(kind) not in (None, "[]"):
                raise UserError(f"it has {kind}, and only text and images can be read")

    def _fall_back_to_answer(self) -> None:
        """Takes the `answer` column as the response if this row's `solution` is empty."""
        is_solution = normalize_name(self.names.get("response")) == "solution"
        if is_solution and not self.is_named("response") and self.peek("response") in (None, ""):
            for name in self.row.keys() - self.names.values():
                if normalize_name(name) == "answer":
                    self.names = self.names | {"response": name}

    def get(self, role: str) -> Any:
        """Returns the role's value and marks its column as used.

        An absent or empty cell is None.
        """
        if role not in self.names:
            return None
        self.read.update(self._paths[role].columns if role in self._paths else [self.names[role]])
        return self.peek(role)

    def peek(self, role: str) -> Any:
        """Returns the role's value or None, without marking its column as used."""
        if role not in self.names:
            return None
        path = self._paths.get(role)
        value = (
            search(path.expression, self.row, path.columns) if path else self.row[self.names[role]]
        )
        return None if value == [] else value

    def ignore(self, role: str) -> None:
        """Marks the role's column as unused, for when it turns out to hold something else."""
        self.read.discard(self.names.get(role, ""))

    def is_named(self, role: str) -> bool:
        """Tells whether the user has named this role in `data.columns`."""
        return role in self.options.columns

    def value(self, role: str) -> Any:
        """Returns the role's value. Raises UserError if the cell is empty."""
        if (value := self.get(role)) is None:
            raise UserError(f"{self.names[role]} is empty")
        return value

    def text(self, role: str, value: Any = None, read: Callable[[Any], Text] = as_text) -> Text:
        """Reads the role's cell, or the item `value` of that cell, as a string or as messages."""
        value = self.value(role) if value is None else value
        try:
            value = messages_in(value)
            return read(str(value) if type(value) in (int, float) and value == value else value)
        except UserError as error:
            raise UserError(f"in {self.names[role]}, {error}") from None

    def items(self, role: str) -> list[Any]:
        """Returns the role's cell as a list. Raises UserError unless it is a non-empty list."""
        value = self.value(role)
        if not isinstance(held := parse_cell(value) if isinstance(value, str) else value, list):
            raise UserError(f"{self.names[role]} must be a list, and is {value!r:.40}")
        if not held:
            raise UserError(f"{self.names[role]} is empty")
        return held

    def number(self, role: str, value: Any = None) -> float:
        """Reads the role's cell, or the item `value` of that cell, as a number."""
        return as_number(self.value(role) if value is None else value, self.names[role])

    def number_or_none(self, role: str) -> float | None:
        """Returns the role's value if it is a number, and otherwise None.

        The column is marked as used only if it holds a number.
        """
        if (value := self.peek(role)) in (None, ""):
            return None
        try:
            number = self.number(role, value)
        except UserError:
            return None
        self.get(role)
        return number


def as_number(value: Any, column: str) -> float:
    """Parses a number as a spreadsheet may have written it, such as with a decimal comma.

    Raises UserError, naming `column`, unless the value is a finite and unambiguous number.
    """
    value = unicodedata.normalize("NFKC", value) if isinstance(value, str) else value
    if isinstance(value, str) and re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", value):
        raise UserError(f"the comma in {value.strip()} may mark decimals or thousands; use a point")
    with suppress(TypeError, ValueError, OverflowError):
        written = (
            value.replace(",", ".").replace("\u2212", "-") if isinstance(value, str) else value
        )
        if math.isfinite(number := float(written)):
            return number
    raise UserError(f"{column} must be a number, and is {value!r:.40}")

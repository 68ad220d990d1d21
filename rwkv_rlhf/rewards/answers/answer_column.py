"""Reads the right answers from the column or the path that `reward.answer_column` names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwkv_rlhf.data.files.cells import normalize_name, parse_cell
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.paths import parse_path, search
from rwkv_rlhf.errors import UserError, join_first

_OPENS_WITH_STRING = re.compile(r"""\s*+(?:\[\s*+\{?|\{)\s*+["']""")


class AnswerColumn:
    """Reads a record's right answers, by a column's name or by a JMESPath expression."""

    def __init__(self, name: str, columns: Sequence[str]) -> None:
        spellings = (x for x in columns if normalize_name(x) == normalize_name(name))
        self.name = name
        self._column = name if name in columns else next(spellings, None)
        self._path_columns = () if self._column else parse_path(name, columns).columns
        self.exists = bool(self._column or self._path_columns)

    def cell(self, record: Record) -> Any:
        """Returns the record's answer as the data file holds it, or None if it has none."""
        row = record.columns or {}
        if self._path_columns:
            return search(self.name, row, self._path_columns)
        return row.get(self._column or self.name)

    def answers(self, record: Record) -> list[str]:
        """Returns each of the record's right answers as text.

        Raises UserError if an answer is an object, which no reply can equal.
        """
        cell = _decoded(self.cell(record))
        values = cell if isinstance(cell, list) else [cell]
        for value in values:
            if isinstance(value, Mapping):
                path = f"{self.name}[]" if isinstance(cell, list) else self.name
                raise UserError(
                    f"The answer in {self.name} is an object. Name the part to compare with: "
                    + join_first(
                        [f"--reward.answer_column {path}.{key}" for key in value], 5, " or "
                    )
                )
        texts = (_as_text(value) for value in values if value is not None and value == value)
        return list(filter(str.strip, texts))


def _decoded(cell: Any) -> Any:
    """Returns the object or list that a CSV cell holds as text, or else the cell unchanged.

    Only text that opens with a quoted string is decoded, since `[1, 2]` can be an interval.
    """
    if not (isinstance(cell, str) and _OPENS_WITH_STRING.match(cell)):
        return cell
    held = parse_cell(cell.strip())
    return held if isinstance(held, Mapping | list) else cell


def _as_text(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    # At 15 digits, 0.1 + 0.2 is 0.3 again.
    return np.format_float_positional(value, precision=15, fractional=False, trim="-")

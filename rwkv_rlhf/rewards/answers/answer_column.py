"""Reads the right answers from the column or the path that `reward.answer_column` names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwkv_rlhf.data.files.cells import normalize_name, parse_cell
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.paths import parse_path, search
from rwkv_rlhf.errors import UserError, join_first


class AnswerColumn:
    """Takes a name or a JMESPath expression, as `data.columns` does."""

    def __init__(self, name: str, columns: Sequence[str]) -> None:
        spellings = (x for x in columns if normalize_name(x) == normalize_name(name))
        self.name = name
        self._column = name if name in columns else next(spellings, None)
        self._path_columns = () if self._column else parse_path(name, columns).columns
        self.exists = bool(self._column or self._path_columns)

    def cell(self, record: Record) -> Any:
        """Returns the value as the file holds it, or None."""
        row = record.columns or {}
        if self._path_columns:
            return search(self.name, row, self._path_columns)
        return row.get(self._column or self.name)

    def answers(self, record: Record) -> list[str]:
        """Returns each answer as text. Raises UserError for an object, which no reply can equal."""
        cell = self.cell(record)
        if isinstance(cell, str) and cell.startswith(('{"', "{'")):  # a table's cell
            cell = held if isinstance(held := parse_cell(cell), Mapping) else cell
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


def _as_text(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    # At 15 digits, 0.1 + 0.2 is 0.3 again.
    return np.format_float_positional(value, precision=15, fractional=False, trim="-")

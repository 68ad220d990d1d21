"""Notes which of a source's columns were read, and words the remarks on those that were not."""

from collections import Counter
from typing import Any

from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY, SUPERVISED, DatasetKind, is_single_reply
from rwkv_rlhf.data.schemas.rated_rows import THUMBS_DOWN
from rwkv_rlhf.data.schemas.suggestions import (
    columns_option,
    flag_columns,
    rating_columns,
    suggest_option,
)


class ColumnUse:
    """Collects the columns that a source's rows have, and those that its records have used."""

    def __init__(self, first_row: Fields) -> None:
        self._first_row = first_row
        self._columns: dict[str, Any] = {}  # as an ordered set
        self._read: set[str] = set()

    def add(self, row: Fields) -> None:
        """Collects the columns of a row whose records have been read."""
        self._columns |= row.row
        self._read |= row.read

    def remarks(self, kind: DatasetKind, notes: Counter[str]) -> list[str]:
        """Returns notes and warnings about unused columns and labels."""
        row, given = self._first_row, self._first_row.options.columns
        unused = [name for name in self._columns if name not in self._read]
        remarks = []
        if unused:
            but = ", except by a reward function" if kind is PROMPT_ONLY else ""
            remarks.append(f"These columns are not used{but}: {format_columns(unused)}.")
        roles = [role for role in ("label", "thumbs", "score") if role in row.names]
        if notes[THUMBS_DOWN] and roles:
            option = columns_option(given | dict.fromkeys(roles))
            remarks.append(f"If the labels are classes, and not thumbs up and down: {option}")
        if kind is PROMPT_ONLY and (guess := suggest_option(row)):
            remarks.append(f"Some look like responses. To train on those, try: {guess}")
        if kind is not SUPERVISED or not is_single_reply(row):
            return remarks
        rating = next(filter(unused.__contains__, rating_columns(row)), None)
        if rating and "score" not in row.names:
            option = columns_option(given | {"score": rating})
            remarks.append(
                f"Warning: every reply is learned, whatever its {rating}. To learn the best to "
                f"each prompt: {option}"
            )
        labels = {row.names[role] for role in ("label", "thumbs") if role in row.names}
        for column in filter(labels.__contains__, unused):
            remarks.append(
                f"Warning: every reply is learned, whatever its {column}. To leave some out: "
                "--data.labels '{VALUE: bad}'"
            )
        if flags := [x for x in flag_columns(row) if x in unused and x not in labels]:
            option = columns_option(given | {"label": flags[0]})
            remarks.append(
                f"Warning: every reply is learned, whatever its {flags[0]}. If that marks the good "
                f"ones: {option}. If it marks the bad ones, add: "
                "--data.labels '{true: bad, false: good}'"
            )
        return remarks

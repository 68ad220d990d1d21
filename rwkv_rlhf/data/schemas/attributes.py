"""Reads a response's ratings, one for each named attribute."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.record import Ratings
from rwkv_rlhf.data.schemas.fields import Fields, as_number
from rwkv_rlhf.data.schemas.labels import thumbs, thumbs_of_word
from rwkv_rlhf.data.schemas.paths import parse_path, search
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage.audit_file import PROBABILITY_COLUMN

SCORE, THUMBS = "score", "thumbs"  # attributes that are found by their role, under any name
_MISSING = ("", "nan", "na", "n/a", "null", "none")


def read_ratings(row: Fields, attributes: Sequence[str], responses: int) -> Ratings:
    """Returns a row's ratings by response and attribute, with None for a missing rating.

    `responses` is the number of responses. Their order is that of the row's record.
    """
    if responses == 1 and "scores" not in row.names:
        return (tuple(_rating(row, name) for name in attributes),)
    scores = _listed_scores(row)
    if list(attributes) != [SCORE] or len(scores) != responses:
        raise UserError(
            f"it has {responses} responses, and ratings need a row for each response, or a score "
            "for each (--rm.attributes score)"
        )
    return tuple((score,) for score in scores)


def numeric_columns(row: Fields) -> list[str]:
    """Returns the numeric columns that have no role, for an error to suggest as attributes."""
    names = []
    for name in row.row.keys() - row.names.values() - {PROBABILITY_COLUMN}:
        with suppress(UserError):
            as_number(row.row[name], name)
            names.append(name)
    return sorted(names)


def _listed_scores(row: Fields) -> list[float]:
    """Returns the scores in the record's order: best first, or chosen before rejected."""
    if "scores" in row.names:
        return sorted((row.number("scores", x) for x in row.items("scores")), reverse=True)
    if row.names.keys() >= {"chosen_score", "rejected_score"}:
        return [row.number("chosen_score"), row.number("rejected_score")]
    if row.names.keys() >= {"first_score", "second_score"}:
        return sorted([row.number("first_score"), row.number("second_score")], reverse=True)
    return []


def _rating(row: Fields, attribute: str) -> float | None:
    if attribute == THUMBS and (meaning := thumbs(row, is_target=True)):
        return float(meaning == "good")
    column, value = _cell(row, attribute)
    if str(value).strip().lower() in _MISSING:
        return None
    if attribute == THUMBS:
        raise UserError(
            f"its {column} is {value!r:.20}. Say which values are good and bad, in this form: "
            "--data.labels '{5: good, 1: bad}'"
        )
    try:
        return as_number(value, column)
    except UserError:
        if not (meaning := thumbs_of_word(row, str(value))):
            raise
    return float(meaning == "good")


def _cell(row: Fields, attribute: str) -> tuple[str, Any]:
    """Returns the name of an attribute's column, and its value or None if the row lacks it."""
    for role in {SCORE: ["score"], THUMBS: ["thumbs", "label", "score"]}.get(attribute, []):
        if role in row.names:
            return row.names[role], row.get(role)
    for column in row.row:
        if normalize_name(column) == normalize_name(attribute):
            row.read.add(column)
            return column, row.row[column]
    path = parse_path(attribute, list(row.row))
    row.read.update(path.columns)
    return attribute, search(attribute, row.row, path.columns) if path.columns else None

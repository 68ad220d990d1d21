"""Detects which feedback a reward model's data holds: preferences, ratings or step labels."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from rwkv_rlhf.data.files.sources import Source
from rwkv_rlhf.data.files.trees import flatten_trees
from rwkv_rlhf.data.schemas.attributes import SCORE, THUMBS, numeric_columns
from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.kinds import (
    PREFERENCE,
    STEPWISE,
    DatasetKind,
    is_single_reply,
    ratings_kind,
)
from rwkv_rlhf.data.schemas.labels import thumbs
from rwkv_rlhf.data.schemas.reader import Reader
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions


def first_rows(sources: Sequence[Source], options: ReadOptions) -> Iterator[Fields]:
    """Yields the first source's first 100 rows, which are enough to tell what the data holds.

    Bad rows are skipped here, since a `Reader` reports them later.
    """
    options = sources[0].own_options(options)
    for row in flatten_trees(islice(sources[0].rows(options), 100)):
        with suppress(UserError):
            if not row.problem:
                yield Fields(row.values, options, sources[0].is_table)


def detect_feedback(sources: Sequence[Source], options: ReadOptions) -> DatasetKind:
    """Returns the kind of feedback that the data holds: step labels, ratings or preferences.

    The result is preferences unless the data can only be read as one of the other kinds.
    """
    rows = list(first_rows(sources, options))
    if any("steps" in row.names for row in rows):
        return STEPWISE
    if not all(map(is_rated_alone, rows)) or not (attributes := _find_attributes(rows)):
        return PREFERENCE
    has_scores = any(row.names.keys() >= {"response", "score"} for row in rows)
    if has_scores and _has_repeated_prompt(sources, options):
        return PREFERENCE  # scored rows are joined into rankings
    return ratings_kind(attributes)


def detect_attributes(sources: Sequence[Source], options: ReadOptions) -> tuple[str, ...]:
    """Returns the names of the rated attributes in data that holds ratings.

    Raises UserError if they cannot be detected, so that the user must name them.
    """
    rows = list(first_rows(sources, options))
    if attributes := _find_attributes(rows):
        return attributes
    numbers = dict.fromkeys(name for row in rows for name in numeric_columns(row))
    hint = f" These hold numbers: {format_columns(numbers)}." if numbers else ""
    raise UserError(f"Name the columns with the ratings in --rm.attributes.{hint}")


def is_rated_alone(row: Fields) -> bool:
    """Tells whether the row has a single response, to which any label or rating then refers."""
    is_listed = isinstance(listed := row.peek("response"), list) and str in map(type, listed)
    return is_single_reply(row) and not is_listed


def _find_attributes(rows: Sequence[Fields]) -> tuple[str, ...]:
    for row in rows:
        if row.layout and row.layout.ratings and not row.is_named("score"):
            return tuple(name for name in row.layout.ratings if name in row.row)
        has_score = not row.names.keys().isdisjoint(
            ("score", "scores", "chosen_score", "first_score")
        )
        is_thumbs = is_single_reply(row) and thumbs(row, is_target=True)
        if is_thumbs and (
            not has_score or row.options.labels or row.number_or_none("score") is None
        ):
            return (THUMBS,)
        if has_score:
            return (SCORE,)
    return ()


def _has_repeated_prompt(sources: Sequence[Source], options: ReadOptions) -> bool:
    seen = set[int]()
    reader = Reader(sources, ratings_kind([SCORE]), replace(options, foreign_template="text"))
    reader.decodes_images = False
    for (number, _), record in reader:
        key = hash((sources[number].group, record.prompt))
        if record.prompt and key in seen:
            return True
        seen.add(key)
    return False

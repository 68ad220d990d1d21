"""Defines `Record`, the common form into which the rows of every schema are read."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from rwkv_rlhf.text import Text
from rwkv_rlhf.text.image_marks import images_in
from rwkv_rlhf.text.messages import as_json

Place = tuple[int, int]  # the index of a source, and a line number in that source
Ratings = tuple[tuple[float | None, ...], ...]  # by response and attribute; None where missing


class Record(NamedTuple):
    """One prompt and its responses, best first, as read from a row of data."""

    prompt: Text
    responses: tuple[Text, ...]  # best first
    margin: float = 0.0
    ranks: tuple[int, ...] = ()  # of the responses, from 0; given only if some are tied
    probability: float = 1.0  # the soft label of a pair: P(the first response is preferred)
    document: bool = False  # true for plain text with no speaker, which is never shown as a chat
    columns: Mapping[str, Any] | None = None  # the row as it is in the file, if a command needs it
    labels: tuple[bool, ...] = ()  # unpaired labels, as for KTO: whether each response is good
    steps: tuple[tuple[str, bool], ...] = ()  # each step of the response, and whether it is good
    ratings: Ratings = ()
    cut_off: tuple[bool, ...] = ()  # whether each response hit a length limit; empty if none did

    @property
    def has_roles(self) -> bool:
        """Whether the prompt or any response is a list of messages rather than a string."""
        return not all(isinstance(text, str) for text in (self.prompt, *self.responses))

    @property
    def has_images(self) -> bool:
        """Whether any message of the prompt or the responses has an image."""
        return any(images_in(self.prompt, *self.responses))

    def as_json(self) -> dict[str, Any]:
        """Returns the record as a JSON object, leaving out fields that have their default value."""
        names = ("margin", "ranks", "probability", "labels", "ratings", "cut_off")
        unusual = {
            name: getattr(self, name)
            for name in names
            if getattr(self, name) != self._field_defaults[name]
        }
        if self.steps:
            unusual["steps"] = [{"text": text, "label": label} for text, label in self.steps]
        responses = list(map(as_json, self.responses))
        return {"prompt": as_json(self.prompt), "responses": responses} | unusual


def column_names(records: Sequence[Record]) -> list[str]:
    """Returns the names of all columns that any of the records has, in order of appearance."""
    return list(dict.fromkeys(name for record in records for name in record.columns or ()))


def sort_by_score(record: Record, scores: Sequence[float]) -> Record:
    """Returns the record with its responses sorted by score, best first. Equal scores are a tie."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    levels = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    ranks = tuple(levels[scores[i]] for i in order) if len(levels) < len(scores) else ()
    return record._replace(responses=tuple(record.responses[i] for i in order), ranks=ranks)


def comparisons(
    count: int, ranks: Sequence[int], probability: float
) -> list[tuple[int, int, float]]:
    """Returns (i, j, P(i is preferred to j)) for each pair i < j of `count` responses.

    The probability is 0.5 where the two have equal `ranks`, and `probability` otherwise.
    """
    ranks = ranks or range(count)
    pairs = combinations(range(count), 2)
    return [(i, j, 0.5 if ranks[i] == ranks[j] else probability) for i, j in pairs]

"""A record: one prompt and its responses, whatever schema they came in."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from rwkv_rlhf.text import Text
from rwkv_rlhf.text.image_marks import images_in
from rwkv_rlhf.text.messages import as_json

Place = tuple[int, int]  # a source's number, and the line in it
Ratings = tuple[tuple[float | None, ...], ...]  # by response and attribute; None where missing


class Record(NamedTuple):
    """A row once it is read: a prompt and its responses, best first."""

    prompt: Text
    responses: tuple[Text, ...]  # best first
    margin: float = 0.0
    ranks: tuple[int, ...] = ()  # given only if some are equal, which is a tie
    probability: float = 1.0  # that the better of two is really preferred
    document: bool = False  # text that no one says, and so is never shown as a chat
    columns: Mapping[str, Any] | None = None  # as in the file, where they are needed
    labels: tuple[bool, ...] = ()  # whether each response is good, if that is known by itself
    steps: tuple[tuple[str, bool], ...] = ()  # of the one response, and whether each is good
    ratings: Ratings = ()
    cut_off: tuple[bool, ...] = ()  # whether each response ran into a limit, if any did

    @property
    def has_roles(self) -> bool:
        """Whether any of its texts is messages."""
        return not all(isinstance(text, str) for text in (self.prompt, *self.responses))

    @property
    def has_images(self) -> bool:
        """In any of its messages."""
        return any(images_in(self.prompt, *self.responses))

    def as_json(self) -> dict[str, Any]:
        """With no field that is at its default."""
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
    """All that any of them has."""
    return list(dict.fromkeys(name for record in records for name in record.columns or ()))


def sort_by_score(record: Record, scores: Sequence[float]) -> Record:
    """Puts the responses best first. Equal scores become a tie."""
    order = sorted(range(len(scores)), key=lambda index: -scores[index])
    levels = {score: rank for rank, score in enumerate(sorted(set(scores), reverse=True))}
    ranks = tuple(levels[scores[i]] for i in order) if len(levels) < len(scores) else ()
    return record._replace(responses=tuple(record.responses[i] for i in order), ranks=ranks)


def comparisons(
    count: int, ranks: Sequence[int], probability: float
) -> list[tuple[int, int, float]]:
    """Each pair of a record's responses, and the probability that its first is preferred."""
    ranks = ranks or range(count)
    pairs = combinations(range(count), 2)
    return [(i, j, 0.5 if ranks[i] == ranks[j] else probability) for i, j in pairs]

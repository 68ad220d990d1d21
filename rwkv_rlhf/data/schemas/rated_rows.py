"""Handles rows that each rate one response, and so can be compared only once all are read."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rwkv_rlhf.data.record import Place, Record, sort_by_score
from rwkv_rlhf.text import Text

THUMBS_DOWN = "left out, as their label marks the reply as bad"


class Rated(NamedTuple):
    """A record that has one response, with its score and its place in the data."""

    place: Place
    record: Record
    score: float | None


def group_by_prompt(rows: Sequence[Rated]) -> list[list[Rated]]:
    """Groups the rows by prompt, in the order of each prompt's first row."""
    groups: dict[Text, list[Rated]] = {}
    for row in rows:
        groups.setdefault(row.record.prompt, []).append(row)
    return list(groups.values())


def as_ranking(group: Sequence[Rated]) -> Record:
    """Joins the rated responses to one prompt into a single record, sorted best first."""
    responses = tuple(row.record.responses[0] for row in group)
    return sort_by_score(
        group[0].record._replace(responses=responses), [row.score or 0 for row in group]
    )


def best_replies(rows: Sequence[Rated], notes: Counter[str]) -> Iterator[Rated]:
    """Yields the rows that SFT learns from, in their order, and counts the others in `notes`.

    If every score is 1, 0 or -1, the scores are thumbs and only 1 is learned. Otherwise the replies
    with the highest score for each prompt are learned. Rows with no score are always learned.
    """
    scores = {row.score for row in rows if row.score is not None}
    are_thumbs = scores in ({-1}, {-1, 1}, {0, 1}, {-1, 0, 1})
    rated = [row for row in rows if row.score is not None]
    groups = {group[0].record.prompt: group for group in group_by_prompt(rated)}
    best = {prompt: max(row.score or 0 for row in group) for prompt, group in groups.items()}
    for row in rows:
        prompt = row.record.prompt
        if row.score is None:
            yield row
        elif are_thumbs and row.score < 1:
            notes[THUMBS_DOWN] += 1
        elif prompt and row.score < best[prompt]:
            notes["left out, as another reply to their prompt has a higher score"] += 1
        else:
            if len(scores) > 1 and not are_thumbs and (not prompt or len(groups[prompt]) == 1):
                span = f"from {min(scores):g} to {max(scores):g}"
                notes[
                    f"learned whatever their score ({span}), as their prompt has no other reply"
                ] += 1
            yield row

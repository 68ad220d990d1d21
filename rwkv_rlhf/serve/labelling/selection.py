"""Which pairs of replies to ask about, and in which order."""

import random
from collections.abc import Sequence
from itertools import combinations

from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.objectives.preference import disagreement
from rwkv_rlhf.storage.label_database import Pair
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.messages import as_json


def join_by_prompt(records: Sequence[Record]) -> list[Record]:
    """A record for each prompt, with each of its replies once."""
    replies: dict[Text, dict[Text, None]] = {}
    for record in records:
        replies.setdefault(record.prompt, {}).update(dict.fromkeys(record.responses))
    return [Record(prompt, tuple(own)) for prompt, own in replies.items()]


def choose_pairs(
    records: Sequence[Record], rewards: Sequence[Tensor] | None, per_prompt: int, seed: int
) -> list[Pair]:
    """Each prompt's first, then each one's second, and so on; at random, or by disagreement.

    `rewards` are [responses, members] for each record.
    """
    rng, ranked = random.Random(seed), []
    for index, record in enumerate(records):
        # The file's order may be that of a score, which must not show in the labels.
        order = rng.sample(range(len(record.responses)), len(record.responses))
        sides = list(combinations(order, 2))
        priorities = [rng.random() for _ in sides]
        if rewards is not None and sides:
            first, second = (rewards[index][list(own)] for own in zip(*sides, strict=True))
            priorities = disagreement(first, second).tolist()
        best = sorted(zip(priorities, sides, strict=True), reverse=True)[:per_prompt]
        for turn, (priority, both) in enumerate(best):
            texts = (record.prompt, *(record.responses[side] for side in both))
            ranked.append((turn, -priority, Pair(*map(as_json, texts))))
    return [pair for *_, pair in sorted(ranked, key=lambda entry: entry[:2])]

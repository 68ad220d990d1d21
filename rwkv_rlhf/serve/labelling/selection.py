"""Which pairs of replies to ask about, and in which order."""

import random
from collections.abc import Container, Sequence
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
    records: Sequence[Record],
    rewards: Sequence[Tensor] | None,
    per_prompt: int,
    seed: int,
    answered: Container[str] = (),
) -> list[Pair]:
    """Each prompt's first, then each one's second, and so on; at random, or by disagreement.

    `rewards` are [responses, members] for each record. Pairs whose digests are `answered` stay.
    """
    ranked = []
    for index, record in enumerate(records):
        prompt, responses = as_json(record.prompt), list(map(as_json, record.responses))
        rng = random.Random(f"{seed} {prompt}")
        # The file's order may be that of a score, which must not show in the labels.
        sides = list(combinations(rng.sample(range(len(responses)), len(responses)), 2))
        priorities = [rng.random() for _ in sides]
        if rewards is not None and sides:
            first, second = (rewards[index][list(own)] for own in zip(*sides, strict=True))
            priorities = disagreement(first, second).tolist()
        pairs = [Pair(prompt, responses[one], responses[other]) for one, other in sides]
        own = list(zip(priorities, pairs, strict=True))
        own.sort(key=lambda entry: (entry[1].digest not in answered, -entry[0]))
        ranked += [
            (turn, -priority, pair) for turn, (priority, pair) in enumerate(own[:per_prompt])
        ]
    return [pair for *_, pair in sorted(ranked, key=lambda entry: entry[:2])]

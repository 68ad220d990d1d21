"""Chooses which pairs of replies to label, and in which order."""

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
    """Merges records with the same prompt into one record, without duplicate replies."""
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
    in_order: bool = False,
) -> list[Pair]:
    """Returns up to `per_prompt` pairs of replies for each prompt, in the order to label them.

    Every prompt's first pair comes before any prompt's second. Pairs are prioritised by an
    ensemble's disagreement if `rewards` is given, with one [responses, members] tensor per record,
    and otherwise at random, or with `in_order` by the records' order. Pairs whose digests are in
    `answered` are chosen first, so that they stay selected.
    """
    ranked = []
    for index, record in enumerate(records):
        prompt, responses = as_json(record.prompt), list(map(as_json, record.responses))
        rng = random.Random(f"{seed} {prompt} {responses}" if in_order else f"{seed} {prompt}")
        # The file may list the replies by score, and that order must not leak into the labels.
        sides = list(combinations(rng.sample(range(len(responses)), len(responses)), 2))
        priorities = [-index if in_order else rng.random() for _ in sides]
        if rewards is not None and sides:
            first, second = (rewards[index][list(own)] for own in zip(*sides, strict=True))
            priorities = disagreement(first, second).tolist()
        pairs = [Pair(prompt, responses[one], responses[other]) for one, other in sides]
        own = list(zip(priorities, pairs, strict=True))
        own.sort(key=lambda entry: (entry[1].digest not in answered, -entry[0]))
        ranked += [
            (turn, -priority, pair) for turn, (priority, pair) in enumerate(own[:per_prompt])
        ]
    distinct: dict[str, Pair] = {}
    for *_, pair in sorted(ranked, key=lambda entry: entry[:2]):
        distinct.setdefault(pair.digest, pair)
    return list(distinct.values())

"""Chooses which pairs of replies to label, and in which order."""

import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.objectives.preference import disagreement
from rwkv_rlhf.storage.label_database import Pair
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.messages import as_json, as_messages, map_texts

# An ensemble ranks this many random pairs for each reply: all of them, for up to 33 replies.
_CANDIDATES_PER_REPLY = 16


def join_by_prompt(records: Sequence[Record]) -> list[Record]:
    """Merges records with the same prompt into one record, without duplicate replies.

    Replies are duplicates if they differ only in their kind of line break, in blank lines, or in
    the whitespace around them.
    """
    replies: dict[Text, dict[Text, Text]] = defaultdict(dict)
    for record in records:
        own = replies[record.prompt]
        for reply in record.responses:
            turns = as_messages(reply, "assistant")
            own.setdefault(tuple(map_texts(turn, _without_blank_lines) for turn in turns), reply)
    return [Record(prompt, tuple(own.values())) for prompt, own in replies.items()]


def choose_pairs(
    records: Sequence[Record],
    rewards: Sequence[Tensor] | None,
    per_prompt: int,
    seed: int,
    started: Iterable[Pair] = (),
    in_order: bool = False,
) -> list[Pair]:
    """Returns up to `per_prompt` pairs of replies for each prompt, in the order to label them.

    Every prompt's first pair comes before any prompt's second. Pairs are prioritised by an
    ensemble's disagreement if `rewards` is given, with one [responses, members] tensor per record,
    and otherwise at random, or with `in_order` by the records' order. Pairs that are among those
    `started` are chosen first, so that they stay selected.
    """
    started_by_prompt = defaultdict(list)
    for pair in started:
        started_by_prompt[_key(pair.prompt)].append(pair)
    ranked = []
    for index, record in enumerate(records):
        prompt, responses = as_json(record.prompt), list(map(as_json, record.responses))
        rng = random.Random(f"{seed} {prompt} {responses}" if in_order else f"{seed} {prompt}")
        kept = _indices_of(started_by_prompt[_key(prompt)], responses)
        wanted = per_prompt + (0 if rewards is None else _CANDIDATES_PER_REPLY * len(responses))
        sides = list(dict.fromkeys([*kept, *_random_pairs(len(responses), wanted, rng)]))
        priorities = [-index if in_order else rng.random() for _ in sides]
        if rewards is not None and sides:
            first, second = (rewards[index][list(own)] for own in zip(*sides, strict=True))
            priorities = disagreement(first, second).tolist()
        order = sorted(range(len(sides)), key=lambda at: (at >= len(kept), -priorities[at]))
        for turn, at in enumerate(order[:per_prompt]):
            # The file may list the replies by score, and that order must not leak into the labels.
            one, other = rng.sample(sides[at], 2)
            ranked.append((turn, -priorities[at], Pair(prompt, responses[one], responses[other])))
    distinct: dict[str, Pair] = {}
    for *_, pair in sorted(ranked, key=lambda entry: entry[:2]):
        distinct.setdefault(pair.digest, pair)
    return list(distinct.values())


def _random_pairs(count: int, wanted: int, rng: random.Random) -> list[tuple[int, int]]:
    """Draws up to `wanted` distinct pairs i < j of indices below `count`, without listing all."""
    total, pairs = math.comb(count, 2), []
    for number in rng.sample(range(total), min(wanted, total)):
        larger = (1 + math.isqrt(1 + 8 * number)) // 2  # the pair (i, j) has number C(j, 2) + i
        pairs.append((number - math.comb(larger, 2), larger))
    return pairs


def _indices_of(pairs: Sequence[Pair], responses: Sequence[Any]) -> list[tuple[int, ...]]:
    """Returns the ascending indices of each pair whose two responses are among those given."""
    index = {_key(response): at for at, response in enumerate(responses)} if pairs else {}
    found = (sorted(index.get(_key(side), -1) for side in pair[1:]) for pair in pairs)
    return list(dict.fromkeys(tuple(sides) for sides in found if sides[0] >= 0))


def _key(text: Any) -> str:
    return json.dumps(text, sort_keys=True)


def _without_blank_lines(text: str) -> str:
    return "\n".join(filter(str.strip, re.split(r"\r\n?|\n", text.strip())))

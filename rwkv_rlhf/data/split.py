"""Splits off validation data that shares no prompt with the training data."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from rwkv_rlhf.data.schemas import Record
from rwkv_rlhf.text.messages import content


def split_keys(record: Record) -> list[str]:
    """What a record must not share with the other side: its prompt, or else its responses."""
    texts = [record.prompt] if record.prompt else record.responses
    return [" ".join(content(text).split()) for text in texts]


def held_out(keys: Sequence[Iterable[Hashable]], fraction: float, seed: int) -> list[bool]:
    """True for about `fraction` of the records. Records linked by any key stay together."""
    leader = list(range(len(keys)))

    def group(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first: dict[Hashable, int] = {}
    for index, own in enumerate(keys):
        for key in own:
            leader[group(index)] = group(first.setdefault(key, index))
    _, groups, sizes = np.unique(
        [group(index) for index in range(len(keys))], return_inverse=True, return_counts=True
    )

    wanted, chosen = max(1, round(fraction * len(keys))), np.zeros(len(sizes), dtype=bool)
    room = wanted
    for each in np.random.default_rng(seed).permutation(len(sizes)):
        if sizes[each] <= room:
            chosen[each], room = True, room - sizes[each]
    if room == wanted:
        chosen[sizes.argmin()] = True
    return list(map(bool, chosen[groups] & ~chosen.all()))

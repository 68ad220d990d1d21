"""Splits off validation data that shares no prompt with the training data."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.image_marks import images_in
from rwkv_rlhf.text.messages import content


def text_key(text: Text) -> int:
    """Returns a hash of a text's words and images that ignores differences in white space."""
    words = " ".join(content(text).split()).encode()
    words += b"".join(image.digest.to_bytes(6) for image in images_in(text))
    return _hash(words)


def split_keys(record: Record) -> list[int]:
    """Returns hashes of the record's prompt, or of its responses if it has no prompt.

    Records that share a hash must not be split between training and validation.
    """
    return list(map(text_key, [record.prompt] if record.prompt else record.responses))


def token_keys(record: Record, *examples: Example) -> list[int]:
    """Returns hashes of the prompt's tokens in each example, such as before and after truncation.

    Two prompts may differ as text, and be the same once they are templated or truncated. A record
    with no prompt gives hashes of its responses. All are negative, unlike those of `split_keys`.
    """
    spans = (span for x in examples for span in ([x.prompt] if record.prompt else x.responses))
    return list(dict.fromkeys(-1 - _hash(span[:, 0].tobytes()) for span in spans))


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def linked_groups(count: int, keys: Iterable[tuple[int, int]]) -> list[int]:
    """Returns a group number for each of `count` records. Those linked by any keys get the same.

    `keys` pairs a record's index with each of its keys.
    """
    leader = list(range(count))

    def group(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first: dict[int, int] = {}
    for index, key in keys:
        leader[group(index)] = group(first.setdefault(key, index))
    return list(map(group, range(count)))


def validation_mask(
    count: int, keys: Iterable[tuple[int, int]], fraction: float, seed: int
) -> NDArray[np.bool_]:
    """Returns a mask that holds out about `fraction` of the `count` records for validation.

    `keys` pairs a record's index with each of its keys. Records that are linked by any key stay on
    the same side, so nothing is held out if all are linked.
    """
    linked = linked_groups(count, keys)
    _, groups, sizes = np.unique(linked, return_inverse=True, return_counts=True)

    wanted, chosen = max(1, round(fraction * count)), np.zeros(len(sizes), dtype=bool)
    remaining = wanted
    for index in np.random.default_rng(seed).permutation(len(sizes)):
        if sizes[index] <= remaining:
            chosen[index], remaining = True, remaining - sizes[index]
    if remaining == wanted:
        chosen[sizes.argmin()] = True
    return chosen[groups] & ~chosen.all()

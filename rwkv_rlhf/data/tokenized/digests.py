"""Computes digests of training data, by which a resumed run checks that the data is unchanged.

Checkpoints store the digests, so they must never change or depend on the cache's layout. A new
field of `Example` may enter `example_digest` only where it differs from its default.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import Example, Truncation, encode, truncate_and_count
from rwkv_rlhf.data.tokenized.split import split_keys
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import ChatFormat

_VERSION_1_CHUNK = 1000


def example_digest(example: Example) -> bytes:
    """Returns an 8-byte hash of an example's tokens, loss mask, labels and prompt columns."""
    parts = (example.prompt, *example.responses)
    labels = [list(map(len, parts)), example.margin, example.ranks, example.probability]
    columns = example.record.columns if example.record else None
    digest = hashlib.blake2b(json.dumps([labels, columns], default=str).encode(), digest_size=8)
    for part in parts:
        digest.update(part.astype("<i8", copy=False).tobytes())
    for response, start, tokens in example.forks:
        digest.update(np.vstack([[response, start], tokens]).astype("<i8").tobytes())
    digest.update(bytes(example.labels))
    if example.ratings:
        digest.update(json.dumps(example.ratings).encode())
    return digest.digest()


def version_1_digest(
    records: Iterable[Record],
    chat_format: ChatFormat,
    truncation: Truncation,
    validation_mask: NDArray[np.bool_] | None,
) -> str:
    """Returns the data digest that version 1 of a checkpoint's fingerprint holds.

    It is a hash of the records in a fixed byte layout, and of any validation mask.
    """
    digest, count, remaining = hashlib.sha256(), 0, iter(records)
    while chunk := list(islice(remaining, _VERSION_1_CHUNK)):
        tokens, notes, sizes, keys = [], [], [], []
        for record in chunk:
            try:
                example = truncate_and_count(
                    encode(record, chat_format, truncation.for_reward), truncation, Counter()
                )
            except UserError:  # a bad record that was left out
                continue
            if example is None:
                continue
            parts = (example.prompt, *example.responses)
            labels = (example.margin, example.characters, example.ranks, example.probability)
            prompt = None
            if not record.responses:
                messages = [] if isinstance(record.prompt, str) else record.prompt
                pairs = [(message.role, message.content) for message in messages]
                prompt = (pairs or record.prompt, record.columns)
            tokens += [(part @ [2, 1]).astype(np.uint32).tobytes() for part in parts]
            notes.append(json.dumps([list(map(len, parts)), *labels, prompt], default=str).encode())
            sizes.append((example.num_tokens, len(notes[-1])))
            keys += [(count, key) for key in split_keys(record)]
            count += 1
        tables = (np.array(table, np.int64).tobytes() for table in (sizes, keys))
        digest.update(b"".join([*tokens, *notes, *tables]))
    if validation_mask is None:
        return digest.hexdigest()
    return hashlib.sha256(digest.hexdigest().encode() + validation_mask.tobytes()).hexdigest()

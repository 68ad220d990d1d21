"""The one path from the data options to training and validation examples."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.data.cache import cached
from rwkv_rlhf.data.columns import listed
from rwkv_rlhf.data.examples import Example, Limit
from rwkv_rlhf.data.purposes import Purpose
from rwkv_rlhf.data.records import Reader
from rwkv_rlhf.data.sources import find_sources
from rwkv_rlhf.data.split import held_out
from rwkv_rlhf.data.store import Examples
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import Codec


class Dataset(NamedTuple):
    train: Sequence[Example]
    val: Sequence[Example]
    codec: Codec  # with its template settled
    digest: str  # of the training examples
    val_digest: str
    columns: list[str]  # of prompts, for a reward function


def load_dataset(
    options: DataOptions, purpose: Purpose, codec: Codec, limit: Limit, seed: int
) -> Dataset:
    if not options.train:
        raise UserError("Name the training data with --data.train FILE.")
    sources = find_sources(options.train), find_sources(options.val, held_out=True)

    def load(name: str, reader: Reader, options: DataOptions) -> tuple[Examples, dict[str, Any]]:
        folder, about = cached(reader, codec, limit, options)
        notes = "".join(f"; {count:,} {what}" for what, count in about["counts"].items())
        if about["left_out"]:
            console.say(about["left_out"], "yellow")
        if not about["count"]:
            raise UserError(
                f"No record of {reader.name} is left{notes}. Check it, and data.max_length."
            )
        console.say(
            f"{name}: {about['count']:,} records, as {' or '.join(about['schemas'])}{notes}."
        )
        if about["unused"]:
            console.say(f"These columns are not used: {listed(about['unused'])}.")
        return Examples(folder), about

    train, about = load("Data", Reader(sources[0], purpose, options), options)
    val: Sequence[Example] = []
    digest = val_digest = about["digest"]
    if options.val:
        settled = replace(options, template=about["template"])
        val, other = load("Validation", Reader(sources[1], purpose, options), settled)
        val_digest = other["digest"]
    elif options.val_fraction:
        keys = train.keys()
        pairs = zip(keys[:, 0].tolist(), keys[:, 1].tolist(), strict=True)
        held = held_out(len(train), pairs, options.val_fraction, seed)
        train, val = Examples(train.folder, ~held), Examples(train.folder, held)
        digest = val_digest = hashlib.sha256(digest.encode() + held.tobytes()).hexdigest()
        if val:
            console.say(f"Validation: {len(val):,} of those, with no prompt on both sides.")
        else:
            console.say("All records share one prompt, so none is held out to validate.", "yellow")
    codec = replace(codec, template=about["template"])
    return Dataset(train, val, codec, digest, val_digest, about["columns"])

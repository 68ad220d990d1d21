"""The one path from the data options to training and validation examples."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.data.examples import Example, Limit, prepare
from rwkv_rlhf.data.records import Schema, read_records
from rwkv_rlhf.data.schemas import Record
from rwkv_rlhf.data.split import held_out, split_keys
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import Codec


class Dataset(NamedTuple):
    train: Sequence[Example]
    val: Sequence[Example]
    codec: Codec  # with its template settled
    digest: str  # of the training examples


def load_dataset(
    options: DataOptions, schema: Schema, codec: Codec, limit: Limit, seed: int
) -> Dataset:
    if options.train is None:
        raise UserError("Name the training data with --data.train FILE.")
    skip = options.on_error == "skip"
    train = read_records(options.train, schema, skip)
    val = read_records(options.val, schema, skip) if options.val else []
    if not options.val and options.val_fraction:
        held = held_out(list(map(split_keys, train)), options.val_fraction, seed)
        if not any(held):
            console.say("All records share one prompt, so none is held out to validate.", "yellow")
        train, val = list(compress(train, (not x for x in held))), list(compress(train, held))

    has_roles = any(codec.is_chat(each.prompt, *each.responses) for each in train)
    template = options.template or ("chat" if has_roles else codec.template) or "plain"
    codec = replace(codec, template=template)

    def examples(name: str, records: list[Record]) -> list[Example]:
        made, counts = prepare(records, codec, limit)
        notes = "".join(f"; {count:,} {what}" for what, count in counts.items())
        if not made:
            raise UserError(f"No {name} record is left{notes}. Check the data and data.max_length.")
        console.say(f"{name.capitalize()}: {len(made):,} records{notes}.")
        return made

    training = examples("training", train)
    digest = hashlib.sha256()
    for example in training:
        digest.update(b"|".join(x.tobytes() for x in (example.prompt, *example.responses)))
        digest.update(repr(example.margin).encode())
    return Dataset(training, examples("validation", val) if val else [], codec, digest.hexdigest())

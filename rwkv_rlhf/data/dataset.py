"""The one path from the data options to training and validation examples."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.data.cache import load_or_build_cache
from rwkv_rlhf.data.columns import format_columns
from rwkv_rlhf.data.examples import Example, Truncation
from rwkv_rlhf.data.kinds import DatasetKind
from rwkv_rlhf.data.records import Reader
from rwkv_rlhf.data.sources import find_sources
from rwkv_rlhf.data.split import validation_mask
from rwkv_rlhf.data.store import ExampleStore
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ChatFormat


class DatasetSplits(NamedTuple):
    train: Sequence[Example]
    val: Sequence[Example]
    chat_format: ChatFormat  # with its template settled
    digest: str  # of the training examples
    val_digest: str
    columns: list[str]  # of prompts, for a reward function


def load_dataset(
    options: DataOptions,
    kind: DatasetKind,
    chat_format: ChatFormat,
    truncation: Truncation,
    seed: int,
) -> DatasetSplits:
    if not options.train:
        raise UserError("Name the training data with --data.train FILE.")
    sources = find_sources(options.train), find_sources(options.val, held_out=True)

    def load(
        name: str, reader: Reader, options: DataOptions
    ) -> tuple[ExampleStore, dict[str, Any]]:
        folder, about = load_or_build_cache(reader, chat_format, truncation, options)
        notes = "".join(f"; {count:,} {what}" for what, count in about["counts"].items())
        if about["left_out"]:
            console.info(about["left_out"], "yellow")
        if not about["count"]:
            raise UserError(
                f"No record of {reader.name} is left{notes}. Check it, and data.max_length."
            )
        console.info(
            f"{name}: {about['count']:,} records, as {' or '.join(about['schemas'])}{notes}."
        )
        if about["unused"]:
            console.info(f"These columns are not used: {format_columns(about['unused'])}.")
        return ExampleStore(folder), about

    train, about = load("Data", Reader(sources[0], kind, options), options)
    val: Sequence[Example] = []
    digest = val_digest = about["digest"]
    if options.val:
        settled = replace(options, template=about["template"])
        val, other = load("Validation", Reader(sources[1], kind, options), settled)
        val_digest = other["digest"]
    elif options.val_fraction:
        keys = train.keys()
        pairs = zip(keys[:, 0].tolist(), keys[:, 1].tolist(), strict=True)
        held = validation_mask(len(train), pairs, options.val_fraction, seed)
        train, val = ExampleStore(train.folder, ~held), ExampleStore(train.folder, held)
        digest = val_digest = hashlib.sha256(digest.encode() + held.tobytes()).hexdigest()
        if val:
            console.info(f"Validation: {len(val):,} of those, with no prompt on both sides.")
        else:
            console.info("All records share one prompt, so none is held out to validate.", "yellow")
    chat_format = replace(chat_format, template=about["template"])
    return DatasetSplits(train, val, chat_format, digest, val_digest, about["columns"])

"""The one path from the data options to training and validation examples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.data.cache import load_or_build_cache
from rwkv_rlhf.data.examples import Example, Truncation
from rwkv_rlhf.data.fingerprint import release_1_digest
from rwkv_rlhf.data.kinds import PROMPT_ONLY, DatasetKind
from rwkv_rlhf.data.records import Reader
from rwkv_rlhf.data.sources import find_sources
from rwkv_rlhf.data.split import validation_mask
from rwkv_rlhf.data.store import ExampleStore
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ChatFormat


class DatasetSplits(NamedTuple):
    """A run's examples."""

    train: Sequence[Example]
    val: Sequence[Example]
    chat_format: ChatFormat  # with its template resolved
    digest: str  # of the training examples
    val_digest: str
    release_1_digest: Callable[[], str]  # reads the data again
    columns: list[str]  # of prompts, for a reward function


def load_dataset(
    options: DataOptions,
    kind: DatasetKind,
    chat_format: ChatFormat,
    truncation: Truncation,
    seed: int,
) -> DatasetSplits:
    """Checks and tokenises the data, or finds it in the cache, and splits off validation data."""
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
        read_as = "prompts" if kind is PROMPT_ONLY else " or ".join(about["schemas"])
        console.info(f"{name}: {about['count']:,} records, as {read_as}{notes}.")
        for remark in about["remarks"]:
            console.info(remark, "yellow" if remark.startswith("Warning") else None)
        return ExampleStore(folder), about

    train, about = load("Data", Reader(sources[0], kind, options), options)
    val = held = None
    if options.val:
        resolved = replace(options, template=about["template"])
        val, _ = load("Validation", Reader(sources[1], kind, options), resolved)
    elif options.val_fraction:
        keys = train.keys()
        pairs = zip(keys[:, 0].tolist(), keys[:, 1].tolist(), strict=True)
        held = validation_mask(len(train), pairs, options.val_fraction, seed)
        train, val = ExampleStore(train.folder, ~held), ExampleStore(train.folder, held)
        if val:
            console.info(f"Validation: {len(val):,} of those, with no prompt on both sides.")
        else:
            console.info("All records share one prompt, so none is held out to validate.", "yellow")
    chat_format = replace(chat_format, template=about["template"])

    def old_digest() -> str:
        records = (record for _, record in Reader(sources[0], kind, options))
        return release_1_digest(records, chat_format, truncation, held)

    digests = train.digest(), val.digest() if val else ""
    return DatasetSplits(train, val or [], chat_format, *digests, old_digest, about["columns"])

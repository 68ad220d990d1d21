"""Loads the training and validation examples that a run's data options name."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import Source, find_sources
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY, DatasetKind
from rwkv_rlhf.data.schemas.reader import Reader
from rwkv_rlhf.data.tokenized.cache import load_or_build_cache
from rwkv_rlhf.data.tokenized.digests import version_1_digest
from rwkv_rlhf.data.tokenized.examples import Example, Truncation
from rwkv_rlhf.data.tokenized.mixture import Mixture, build_mixture
from rwkv_rlhf.data.tokenized.split import validation_mask
from rwkv_rlhf.data.tokenized.store import ExampleStore
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.data_sources import parse_sources
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.text import ChatFormat


class DatasetSplits(NamedTuple):
    """A run's training and validation examples, with the digests that a resumed run checks."""

    train: Sequence[Example]
    val: Sequence[Example]
    chat_format: ChatFormat  # with its template resolved
    digest: str  # of the training examples
    val_digest: str
    version_1_digest: Callable[[], str]  # computes the digest of fingerprint version 1, slowly
    columns: list[str]  # the column names of prompt rows, which a reward function receives
    stored_split_seed: int | None
    train_sizes: list[int]  # the number of training examples from each source in `data.train`
    mixture: Mixture | None  # None if those sources are joined
    val_sources: NDArray[np.int64]  # each example's source in `data.val`; empty if that is unset


def load_dataset(
    options: DataOptions,
    kind: DatasetKind,
    chat_format: ChatFormat,
    truncation: Truncation,
    stored_split_seed: int | None = None,
) -> DatasetSplits:
    """Checks and tokenises the data, or finds it in the cache, and splits off validation data.

    `stored_split_seed` is given when resuming a run whose validation split depended on its seed.
    """
    if not options.train:
        raise UserError("Name the training data with --data.train FILE.")
    sources = find_sources(options.train), find_sources(options.val, held_out=True)

    def read(files: Sequence[Source]) -> Reader:
        return Reader(files, kind, options, False, lambda: chat_format.tokenizer.control_tokens)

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
            console.info(remark, "yellow" if "Warning: " in remark else None)
        return ExampleStore(folder), about

    train, about = load("Data", read(sources[0]), options)
    val = held = None
    val_sources = np.empty(0, np.int64)
    if options.val:
        resolved = replace(options, template=about["template"])
        val, _ = load("Validation", read(sources[1]), resolved)
        val_sources = _positions(val, sources[1])
        _warn_of_overlap(train, val)
    elif options.val_fraction:
        keys = train.keys()
        if stored_split_seed is not None:  # such a run linked records by their text alone
            keys = keys[keys[:, 1] >= 0]
        pairs = zip(keys[:, 0].tolist(), keys[:, 1].tolist(), strict=True)
        held = validation_mask(len(train), pairs, options.val_fraction, stored_split_seed or 0)
        train, val = ExampleStore(train.folder, ~held), ExampleStore(train.folder, held)
        if val:
            console.info(f"Validation: {len(val):,} of those, with no prompt on both sides.")
        else:
            console.info("All records share one prompt, so none is held out to validate.", "yellow")
    chat_format = replace(chat_format, template=about["template"])

    def old_digest() -> str:
        records = (record for _, record in read(sources[0]))
        return version_1_digest(records, chat_format, truncation, held)

    sizes = np.bincount(_positions(train, sources[0]), minlength=len(options.train)).tolist()
    return DatasetSplits(
        train=train,
        val=val or [],
        chat_format=chat_format,
        digest=train.digest(),
        val_digest=val.digest() if val else "",
        version_1_digest=old_digest,
        columns=about["columns"],
        stored_split_seed=stored_split_seed,
        train_sizes=sizes,
        mixture=build_mixture(parse_sources(options.train), sizes),
        val_sources=val_sources,
    )


def _positions(examples: ExampleStore, sources: Sequence[Source]) -> NDArray[np.int64]:
    """Returns, for each example, the position of its source in the user's list."""
    return np.array([source.position for source in sources])[examples.origins()]


def _warn_of_overlap(train: ExampleStore, val: ExampleStore) -> None:
    keys = val.keys()
    if shared := len(np.unique(keys[np.isin(keys[:, 1], train.keys()[:, 1]), 0])):
        console.info(
            f"Warning: {shared:,} of the {len(val):,} validation records share their prompt with "
            "the training data, so the validation metrics may be too good.",
            "yellow",
        )

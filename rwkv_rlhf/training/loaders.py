"""Hands Lightning the indices of each step's examples, and loads their images ahead of time."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from rwkv_rlhf.data.tokenized.examples import Example, images_of
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.training.context import RunContext


def training_loader(context: RunContext, start: int) -> DataLoader[Any]:
    """Returns a loader of the example indices for each step from `start` to the end of its epoch.

    If no step is left, it yields one empty batch, so that Lightning still validates.
    """
    per_epoch = context.steps_per_epoch
    steps = range(start, min((start // per_epoch + 1) * per_epoch, context.total_steps))
    return _index_loader(steps, context.step_indices) if steps else _index_loader([[]], list)


def validation_loader(context: RunContext) -> DataLoader[Any]:
    """Returns a loader of the example indices for each validation batch."""
    return _index_loader(list(context.batch_plan.sequential_batches(len(context.data.val))), list)


def _index_loader(items: Any, to_indices: Callable[[Any], list[int]]) -> DataLoader[Any]:
    """Returns a DataLoader that yields `to_indices(item)` for each item, as a tensor."""

    def collate(item: Any) -> Tensor:
        return torch.tensor(to_indices(item), dtype=torch.int64)

    # With a generator of its own, the loader leaves the global random state alone.
    return DataLoader(items, batch_size=None, collate_fn=collate, generator=torch.Generator())


def prefetch_images(
    vision: Vision,
    context: RunContext,
    steps: Iterable[list[int]],
    count_tokens: Callable[[Example], int],
) -> None:
    """Starts to load this rank's images. `steps` holds the training examples of each step."""
    rank = context.trainer_setup.trainer.global_rank
    for indices in steps:
        examples = [context.data.train[index] for index in indices]
        tokens = list(map(count_tokens, examples))
        for places, _ in context.batch_plan.split_microbatches(range(len(tokens)), tokens, rank):
            vision.preprocessing.prefetch(images_of(examples[at] for at in places).values())

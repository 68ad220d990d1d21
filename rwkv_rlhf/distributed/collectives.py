"""Collective operations that also work in a single process.

Every rank must make the same calls, in the same order.
"""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")


def all_gather_object(value: T) -> list[T]:
    """Returns a list of every rank's `value`, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sums `values` over all ranks, in place, and returns the tensor."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def any_rank(flag: bool, device: torch.device) -> bool:
    """Returns whether `flag` is true on at least one rank."""
    return bool(all_reduce_sum(torch.tensor(int(flag), device=device)))


def max_over_ranks(value: int, device: torch.device) -> int:
    """Returns the largest `value` that any rank passes."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return value
    dist.all_reduce(largest := torch.tensor(value, device=device), dist.ReduceOp.MAX)
    return int(largest)

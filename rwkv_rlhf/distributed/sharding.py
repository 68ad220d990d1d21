"""A parameter is whole on every rank, or sharded by ZeRO-3 or FSDP2. This hides which."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "ds_id") or is_dtensor(x)


def is_dtensor(x: object) -> bool:
    """Whether it is one of FSDP2's DTensors."""
    return hasattr(x, "to_local")


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties the parameter


def local_shard(parameter: Any) -> Tensor:
    """This rank's part. Writing to it changes the parameter, unseen by autograd."""
    if hasattr(parameter, "ds_id"):
        parameter = parameter.ds_tensor
    part: Tensor = parameter.detach().to_local() if is_dtensor(parameter) else parameter
    return part.data


def matching_shards(parameter: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's part of the parameter, and the same part of a tensor of its whole shape."""
    part = local_shard(parameter)
    if hasattr(parameter, "ds_id"):  # equal flat slices, of which the last are padded
        own = full.flatten()[dist.get_rank() * len(part) :][: len(part)]
        return part[: len(own)], own.to(part.device)
    if is_dtensor(parameter):  # equal runs of rows
        rows = -(-len(full) // dist.get_world_size())
        return part, full[dist.get_rank() * rows :][:rows]
    return part, full


def full_tensor(x: Any) -> Tensor:
    """All ranks must ask together."""
    if hasattr(x, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters([x]):
            x = x.detach().clone()
    value: Tensor = x.full_tensor() if is_dtensor(x) else x
    return value.detach()


def all_reduce_sum(values: Tensor) -> Tensor:
    """Over the ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values

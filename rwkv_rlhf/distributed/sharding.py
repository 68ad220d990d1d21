"""A parameter is whole on every rank, or sharded by ZeRO-3 or FSDP2. This hides which."""

from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist


def is_sharded(x: Tensor) -> bool:
    """By ZeRO-3 or by FSDP2."""
    return hasattr(x, "ds_id") or is_dtensor(x)


def is_dtensor(x: object) -> bool:
    """Whether it is one of FSDP2's DTensors."""
    return hasattr(x, "to_local")


def full_shape(parameter: Tensor) -> torch.Size:
    """Also of a parameter that ZeRO-3 has emptied."""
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
    """The whole of a tensor that may be sharded. All ranks must ask together."""
    if hasattr(x, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters([x]):
            x = x.detach().clone()
    value: Tensor = x.full_tensor() if is_dtensor(x) else x
    return value.detach()


def full_state_dict(
    model: nn.Module, include_frozen: bool = True, from_master_weights: bool = False
) -> dict[str, Tensor]:
    """The state dict on rank 0's CPU. Other ranks get nothing.

    What lies whole on the CPU already is not copied.
    """
    is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
    weights = {}
    for name, parameter in model.state_dict(keep_vars=True).items():
        if include_frozen or parameter.requires_grad:
            value = _master_weight(parameter) if from_master_weights else None
            value = full_tensor(parameter) if value is None else value
            if is_rank_zero:
                weights[name] = value.cpu()
    return weights


def _master_weight(parameter: Tensor) -> Tensor | None:
    """DeepSpeed's fp32 copy of a half-precision parameter, which has the small updates too."""
    has_master = hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")
    if not (has_master and parameter.requires_grad) or parameter.dtype == torch.float32:
        return None
    from deepspeed.utils import safe_get_full_fp32_param

    master: Tensor = safe_get_full_fp32_param(parameter)
    return master.detach()

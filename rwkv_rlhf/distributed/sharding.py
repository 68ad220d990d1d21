"""Accesses parameters in the same way, whether replicated or sharded by ZeRO-3 or FSDP2."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist


def is_sharded(x: Tensor) -> bool:
    """Returns whether the tensor is sharded across ranks by ZeRO-3 or FSDP2."""
    return hasattr(x, "ds_id") or is_dtensor(x)


def is_dtensor(x: object) -> bool:
    """Returns whether `x` is a DTensor, the type of FSDP2's sharded parameters."""
    return hasattr(x, "to_local")


def full_shape(parameter: Tensor) -> torch.Size:
    """Returns a parameter's unsharded shape, even if ZeRO-3 has partitioned it."""
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties the parameter


def local_shard(parameter: Any) -> Tensor:
    """Returns this rank's shard of a parameter, or all of it if it is not sharded.

    Writing to the result changes the parameter, without autograd noticing.
    """
    if hasattr(parameter, "ds_id"):
        parameter = parameter.ds_tensor
    part: Tensor = parameter.detach().to_local() if is_dtensor(parameter) else parameter
    return part.data


def matching_shards(parameter: Tensor, full: Tensor) -> tuple[Tensor, Tensor]:
    """Returns this rank's shard of `parameter`, and the corresponding slice of `full`.

    `full` is a tensor with the parameter's unsharded shape, such as its gradient.
    """
    part = local_shard(parameter)
    if hasattr(parameter, "ds_id"):  # equal flat slices, of which the last are padded
        own = full.flatten()[dist.get_rank() * len(part) :][: len(part)]
        return part[: len(own)], own.to(part.device)
    if is_dtensor(parameter):  # equal blocks of rows
        rows = -(-len(full) // dist.get_world_size())
        return part, full[dist.get_rank() * rows :][:rows]
    return part, full


def full_tensor(x: Any) -> Tensor:
    """Gathers a possibly sharded tensor, and returns it whole.

    All ranks must call this together.
    """
    if hasattr(x, "ds_id"):
        from deepspeed import zero

        with zero.GatheredParameters([x]):
            x = x.detach().clone()
    value: Tensor = x.full_tensor() if is_dtensor(x) else x
    return value.detach()


def full_state_dict(
    model: nn.Module,
    include: Callable[[str, Tensor], bool] | None = None,
    from_master_weights: bool = False,
) -> dict[str, Tensor]:
    """Gathers the model's state dict onto rank 0's CPU, and returns an empty dict on other ranks.

    Unsharded tensors that are already on the CPU are not copied. With `from_master_weights`,
    DeepSpeed's fp32 copies are used where they exist. `include` chooses among the tensors.
    """
    is_rank_zero = not dist.is_initialized() or dist.get_rank() == 0
    weights = {}
    for name, parameter in model.state_dict(keep_vars=True).items():
        if include is None or include(name, parameter):
            value = _master_weight(parameter) if from_master_weights else None
            value = full_tensor(parameter) if value is None else value
            if is_rank_zero:
                weights[name] = value.cpu()
    return weights


def _master_weight(parameter: Tensor) -> Tensor | None:
    """Returns DeepSpeed's fp32 master copy of a half-precision parameter, or None if it has none.

    The master copy keeps the small updates that half precision rounds away.
    """
    has_master = hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")
    if not (has_master and parameter.requires_grad) or parameter.dtype == torch.float32:
        return None
    from deepspeed.utils import safe_get_full_fp32_param

    master: Tensor = safe_get_full_fp32_param(parameter)
    return master.detach()

"""The defaults that depend on the device: precision, TF32 and compilation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rwkv_rlhf.distributed.zero import precision_in_config
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions, TrainerOptions
from rwkv_rlhf.training.setup.trainer import TrainerSetup

_AMPERE = (8, 0)  # the first GPUs with bf16 and TF32


def gpu_capability(options: TrainerOptions) -> tuple[int, int] | None:
    """Returns the lowest CUDA compute capability of the run's GPUs on this node, or None."""
    if options.accelerator not in ("auto", "cuda", "gpu") or not torch.cuda.is_available():
        return None
    indices = list(range(torch.cuda.device_count()))
    if isinstance(options.devices, list):
        indices = [index for index in indices if index in options.devices]
    elif options.devices != "auto" and options.devices > 0:
        indices = indices[: options.devices]
    return min(map(torch.cuda.get_device_capability, indices), default=None)


def device_defaults(options: RunOptions) -> dict[str, Any]:
    """Returns a new run's default precision and TF32 setting, keyed by dotted option name."""
    has_bf16 = (gpu_capability(options.trainer) or (0, 0)) >= _AMPERE
    return {"trainer.precision": default_precision(options, has_bf16), "trainer.tf32": has_bf16}


def compiles_by_default(options: RunOptions, shape: Architecture, setup: TrainerSetup) -> bool:
    """Returns the default of `model.compile`: true for RWKV on a CUDA GPU, except under ZeRO-3.

    DeepSpeed's ZeRO-3 gathers each layer's weights in a hook, which would cause graph breaks
    throughout a block.
    """
    under_zero_3 = setup.deepspeed is not None and setup.zero_stage == 3
    return bool(gpu_capability(options.trainer)) and shape.family == "RWKV" and not under_zero_3


@contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Lets a GPU compute fp32 matrix products in TF32, or forbids it, within this context."""
    # Setting `allow_tf32` sets both of torch's flags, but only `fp32_precision` is always readable.
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.fp32_precision, allowed
    try:
        yield
    finally:
        matmul.allow_tf32 = before == "tf32"
        matmul.fp32_precision = before


def default_precision(options: RunOptions, has_bf16: bool) -> str:
    """Returns the default of `trainer.precision`, on a device that has bf16 or not."""
    strategy = options.trainer.strategy
    if strategy.endswith(".json") and (named := precision_in_config(strategy)):
        return named
    # DeepSpeed would cast the weights, and LOMO keeps no fp32 copy for small updates to add up in.
    is_deepspeed = strategy.startswith("deepspeed") or strategy.endswith(".json")
    loses_updates = is_deepspeed and options.optim.name in FUSED_BACKWARD_OPTIMIZERS
    return "bf16-mixed" if has_bf16 and not loses_updates else "32-true"

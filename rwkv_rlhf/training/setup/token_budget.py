"""Sizes micro-batches from the GPU's memory, where `data.max_tokens` is unset."""

from collections.abc import Callable

import torch

from rwkv_rlhf import console
from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.training.setup.memory import MemoryEstimate

_USABLE_FRACTION = 0.8  # the rest is for fragmentation, workspaces and the estimate's own error
_GRANULARITY = 256  # tokens


def free_device_bytes(device: torch.device) -> int | None:
    """Returns a CUDA GPU's free memory, including PyTorch's unused cache; None on other devices."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def fitting_token_budget(
    options: RunOptions, device: torch.device, estimate: MemoryEstimate, longest: Callable[[], int]
) -> int | None:
    """Returns the most tokens in a micro-batch that fit on every rank, or None to set no limit.

    All ranks must call it together, before the weights are placed. `longest` returns the number of
    tokens in the longest record.
    """
    if options.data.max_tokens is not None or (free := free_device_bytes(device)) is None:
        return None
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS or options.loss_depends_on_microbatches:
        return None
    free = min(all_gather_object(free))
    budget = estimate.tokens_within(_USABLE_FRACTION * free) // _GRANULARITY * _GRANULARITY
    if budget < (needed := longest()):
        budget = needed
        console.info(
            f"Warning: the longest record alone, of {needed:,} tokens, needs about "
            f"{console.format_bytes(estimate.total(needed))} with the model, and the GPU has "
            f"{console.format_bytes(free)} free. If it runs out, use "
            "--model.activation_checkpointing, an adapter or a lower data.max_length.",
            "yellow",
        )
    console.info(
        f"Micro-batches hold at most {budget:,} tokens (data.max_tokens), for the "
        f"{console.format_bytes(free)} that are free on the GPU."
    )
    return budget

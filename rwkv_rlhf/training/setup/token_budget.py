"""Sizes micro-batches from the GPU's memory, where `data.max_tokens` is unset."""

from dataclasses import replace
from itertools import chain

import torch

from rwkv_rlhf import console
from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.dotted import replace_options
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup.memory import estimate_memory

_USABLE_FRACTION = 0.8  # the rest is for fragmentation, workspaces and the estimate's own error
_GRANULARITY = 256  # tokens


def longest_example_tokens(module: TrainingModule) -> int:
    """No micro-batch can be held to fewer."""
    data = module.context.data
    return max(map(module.max_example_tokens, chain(data.train, data.val)))


def free_device_bytes(device: torch.device) -> int | None:
    """With what torch has cached, and could use again. None on any device but a CUDA GPU."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def size_microbatches(module: TrainingModule) -> None:
    """All ranks call it, before the weights are placed, and take the size that fits on each.

    So this is the one option that is resolved after the module is built: the ranks must have met.
    """
    options = module.options
    if options.data.max_tokens is not None or (free := free_device_bytes(module.device)) is None:
        return
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS or options.loss_depends_on_microbatches:
        return
    free = min(all_gather_object(free))
    estimate, longest = estimate_memory(module), longest_example_tokens(module)
    budget = estimate.tokens_within(_USABLE_FRACTION * free) // _GRANULARITY * _GRANULARITY
    if budget < longest:
        budget = longest
        console.info(
            f"Warning: the longest record alone, of {longest:,} tokens, needs about "
            f"{console.format_bytes(estimate.total(longest))} with the model, and the GPU has "
            f"{console.format_bytes(free)} free. If it runs out, use "
            "--model.activation_checkpointing, an adapter or a lower data.max_length.",
            "yellow",
        )
    console.info(
        f"Micro-batches hold at most {budget:,} tokens (data.max_tokens), for the "
        f"{console.format_bytes(free)} that are free on the GPU."
    )
    module.options = replace_options(options, {"data.max_tokens": budget})
    schedule = replace(module.context.batch_plan, max_tokens=budget)
    module.context = replace(module.context, options=module.options, batch_plan=schedule)

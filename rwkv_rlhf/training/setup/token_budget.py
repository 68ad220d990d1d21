"""Chooses `data.max_tokens` and `model.activation_checkpointing` from the free memory."""

from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch

from rwkv_rlhf.models import Backbone
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.training.setup.memory import MemoryEstimate

USABLE_FRACTION = 0.85  # the rest is for fragmentation, workspaces and the estimate's own error
USEFUL_TOKENS = 2048  # a smaller pass leaves much of a GPU idle
_MAX_TOKENS_ON_A_CPU = 8192  # which gains no speed from more
_GRANULARITY = 256  # tokens


class Budget(NamedTuple):
    """The size of a run's passes, and the estimate of its memory."""

    max_tokens: int  # 0 is no limit
    activation_checkpointing: bool
    estimate: MemoryEstimate


def why_batches_stay_whole(options: RunOptions, backbone: Backbone) -> str:
    """Returns the reason why the run cannot cut a record into chunks, or "" if it can."""
    if not backbone.has_fixed_state:
        return "a transformer has no fixed-size state to carry across a cut"
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS:
        return f"{options.optim.name} cannot add up the gradients of several passes"
    return ""


def free_device_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Returns a GPU's free memory, with what torch has cached; or a rank's share of the host's."""
    if device.type != "cuda":  # half is left for the data, and for other programs
        return int(psutil.virtual_memory().available // (2 * ranks_on_node))
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def choose_budget(
    options: RunOptions,
    estimate: Callable[[bool], MemoryEstimate],
    free_bytes: float,
    on_cpu: bool,
    whole_tokens: int,
) -> Budget:
    """Returns the user's values for the two options, and for unset ones what fits in `free_bytes`.

    `estimate` takes whether activation checkpointing is on. `whole_tokens` is the size of the
    largest record if it cannot be cut, and else 0.
    """
    given, capacity = options.data.max_tokens, USABLE_FRACTION * free_bytes
    checkpointing = options.model.activation_checkpointing
    if checkpointing is None:
        checkpointing = estimate(False).total(given or max(USEFUL_TOKENS, whole_tokens)) > capacity
    chosen = estimate(checkpointing)
    if given is not None:
        return Budget(given, checkpointing, chosen)
    is_fused = options.optim.name in FUSED_BACKWARD_OPTIMIZERS
    if is_fused or (whole_tokens and options.loss_depends_on_microbatches):
        return Budget(0, checkpointing, chosen)
    fitting = max(chosen.tokens_within(capacity) // _GRANULARITY, 1) * _GRANULARITY
    fitting = min(fitting, _MAX_TOKENS_ON_A_CPU) if on_cpu else fitting
    return Budget(max(fitting, whole_tokens), checkpointing, chosen)

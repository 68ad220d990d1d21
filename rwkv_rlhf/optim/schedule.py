"""The learning rate at each step."""

import math

from rwkv_rlhf.options.run import OptimOptions


def peak_lr(options: OptimOptions) -> float:
    """Returns the peak learning rate, `optim.lr`, which the run must already have resolved."""
    assert options.lr is not None, "a run resolves the learning rate before it starts"
    return options.lr


def lr_factor(step: int, total: int, options: OptimOptions) -> float:
    """Returns the fraction of the peak learning rate at `step` (from 0) of `total` updates."""
    warmup = int(options.warmup) if options.warmup >= 1 else round(options.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    progress = min((step - warmup) / max(total - warmup, 1), 1)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
    return options.final_lr_ratio + (1 - options.final_lr_ratio) * left[options.schedule]

"""Optimizers, their parameter groups, and learning-rate schedules."""

from rwkv_rlhf.optim.factory import (
    FUSED_BACKWARD_OPTIMIZERS,
    build_optimizer,
    optimizer_class,
    parameter_groups,
)
from rwkv_rlhf.optim.schedule import lr_factor, peak_lr

__all__ = [
    "FUSED_BACKWARD_OPTIMIZERS",
    "build_optimizer",
    "lr_factor",
    "optimizer_class",
    "parameter_groups",
    "peak_lr",
]

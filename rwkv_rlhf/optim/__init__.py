"""Optimizers, their groups, and learning-rate schedules."""

from rwkv_rlhf.optim.building import FUSED, build_optimizer, optimizer_class, parameter_groups
from rwkv_rlhf.optim.schedule import peak_rate, rate_factor

__all__ = [
    "FUSED",
    "build_optimizer",
    "optimizer_class",
    "parameter_groups",
    "peak_rate",
    "rate_factor",
]

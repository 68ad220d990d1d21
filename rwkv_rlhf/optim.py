"""Optimizer groups, the choice of optimizer, and learning-rate schedules."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rwkv_rlhf.options.run import OptimOptions

_MULTIPLIERS = {"time_mix": 1, "time_decay": 2, "time_first": 3, "w0": 2}
_PILE_STAGE_2 = {**_MULTIPLIERS, "time_mix": 5, "time_decay": 5, "time_first": 5}


def parameter_groups(
    named: Iterable[tuple[str, nn.Parameter]], options: OptimOptions
) -> list[dict[str, Any]]:
    """One group for each rate multiplier and weight decay. A critic has groups of its own."""
    multipliers = _PILE_STAGE_2 if options.my_pile_stage == 2 else _MULTIPLIERS
    groups: dict[tuple[bool, float, float], list[nn.Parameter]] = {}
    for name, parameter in named:
        if not parameter.requires_grad:
            continue
        leaf = name.rpartition(".")[2]
        scale = next((x for start, x in multipliers.items() if leaf.startswith(start)), 1)
        shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 empties the parameter
        is_large_matrix = leaf == "weight" and sum(size > 1 for size in shape) >= 2
        scale, decay = scale if options.layerwise_lr else 1, options.weight_decay * is_large_matrix
        groups.setdefault((name.startswith("critic."), scale, decay), []).append(parameter)
    return [
        {"params": members, "lr": peak_rate(options) * scale, "weight_decay": decay}
        | {"lr_scale": scale, "critic": critic}
        for (critic, scale, decay), members in sorted(groups.items())
    ]


def peak_rate(options: OptimOptions) -> float:
    assert options.lr is not None, "a run settles the rate before it starts"
    return options.lr


def build_optimizer(
    named: Iterable[tuple[str, nn.Parameter]],
    options: OptimOptions,
    device: torch.device,
    zero: dict[str, Any] | None = None,
) -> Optimizer:
    """`zero` is DeepSpeed's `zero_optimization` section, or None without DeepSpeed."""
    groups = parameter_groups(named, options)
    if options.name == "sgd":
        return torch.optim.SGD(groups)
    adam: dict[str, Any] = {"betas": tuple(options.betas), "eps": options.eps}
    optimizer: Optimizer
    if zero and zero.get("offload_optimizer", {}).get("device", "none") != "none":
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        optimizer = DeepSpeedCPUAdam(groups, **adam)
    elif zero is not None and device.type == "cuda":
        from deepspeed.ops.adam import FusedAdam

        optimizer = FusedAdam(groups, **adam)
    else:
        optimizer = torch.optim.AdamW(groups, fused=True, **adam)
    return optimizer


def rate_factor(step: int, total: int, options: OptimOptions) -> float:
    """The share of the peak rate for update `step` of `total`, counted from 0."""
    warmup = int(options.warmup) if options.warmup >= 1 else round(options.warmup * total)
    if step < warmup:
        return (step + 1) / warmup
    progress = min((step - warmup) / max(total - warmup, 1), 1)
    left = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1}
    return options.final_lr_ratio + (1 - options.final_lr_ratio) * left[options.schedule]

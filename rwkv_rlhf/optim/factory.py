"""Builds the optimizer that `optim.name` names, and its parameter groups."""

import inspect
import re
import warnings
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rwkv_rlhf.distributed.compat import extension_build_lock
from rwkv_rlhf.distributed.sharding import full_shape
from rwkv_rlhf.errors import UserError, did_you_mean, first_line
from rwkv_rlhf.kernels.nf4 import bitsandbytes
from rwkv_rlhf.optim.lomo import AdaLomo, Lomo
from rwkv_rlhf.optim.schedule import peak_lr
from rwkv_rlhf.options.run import OptimOptions
from rwkv_rlhf.support.imports import import_object

FUSED_BACKWARD_OPTIMIZERS = {"lomo": Lomo, "adalomo": AdaLomo}  # update during backward
ADAMW_8BIT = "adamw_8bit"
_NAMED: dict[str, type[Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    **FUSED_BACKWARD_OPTIMIZERS,
}
_MULTIPLIERS = {"time_mix": 1, "time_decay": 2, "time_first": 3, "w0": 2}
_PILE_STAGE_2 = {**_MULTIPLIERS, "time_mix": 5, "time_decay": 5, "time_first": 5}


def parameter_groups(
    named: Iterable[tuple[str, nn.Parameter]], options: OptimOptions
) -> list[dict[str, Any]]:
    """Groups the trainable parameters by learning-rate multiplier and weight decay.

    Only weight matrices get weight decay. A critic's parameters go in separate groups.
    """
    multipliers = _PILE_STAGE_2 if options.my_pile_stage == 2 else _MULTIPLIERS
    groups: dict[tuple[bool, float, float], list[nn.Parameter]] = {}
    for name, parameter in named:
        if not parameter.requires_grad:
            continue
        leaf = name.rpartition(".")[2]
        scale = multipliers.get(re.sub("^time_mix.*", "time_mix", leaf), 1)
        is_large_matrix = leaf == "weight" and sum(size > 1 for size in full_shape(parameter)) >= 2
        scale = scale if options.layerwise_lr else 1
        decay = options.weight_decay if is_large_matrix else 0.0
        groups.setdefault((name.startswith("critic."), scale, decay), []).append(parameter)
    return [
        {"params": members, "lr": peak_lr(options) * scale, "weight_decay": decay}
        | {"lr_scale": scale, "critic": critic}
        for (critic, scale, decay), members in sorted(groups.items())
    ]


def optimizer_class(name: str) -> type[Optimizer]:
    """Returns the optimizer class for a short name or a class path, or raises UserError."""
    if name == ADAMW_8BIT:
        adamw_8bit: type[Optimizer] = bitsandbytes().optim.AdamW8bit
        return adamw_8bit
    try:
        found = _NAMED.get(name) or import_object(name)
    except UserError as error:
        names = [*_NAMED, ADAMW_8BIT]
        raise UserError(
            f"optim.name takes {', '.join(names)} or a class path such as torch.optim.Adafactor, "
            f"but not {name}: {first_line(error)}.{did_you_mean(name, names)}"
        ) from error
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise UserError(f"optim.name must be a torch.optim.Optimizer, and {name} is not.")
    return found


def build_optimizer(
    named: Iterable[tuple[str, nn.Parameter]],
    options: OptimOptions,
    device: torch.device,
    zero: dict[str, Any] | None = None,
    fused: bool = True,
) -> Optimizer:
    """Builds the optimizer that the options describe, over the trainable parameters in `named`.

    `zero` is DeepSpeed's `zero_optimization` section, or None without DeepSpeed. `fused` allows
    torch's fused AdamW.
    """
    kind: Any = optimizer_class(options.name)
    arguments: dict[str, Any] = {"lr": peak_lr(options)}
    if {"betas", "eps"} <= inspect.signature(kind).parameters.keys():
        arguments |= {"betas": tuple(options.betas), "eps": options.eps}
    if options.name == "adamw":
        if zero and (zero.get("offload_optimizer") or {}).get("device", "none") != "none":
            kind = resolve_name("deepspeed.ops.adam.DeepSpeedCPUAdam")
        elif zero is not None and device.type == "cuda":
            kind = resolve_name("deepspeed.ops.adam.FusedAdam")
        else:
            arguments["fused"] = fused
    groups = parameter_groups(named, options)
    try:
        with extension_build_lock(kind.__module__.startswith("deepspeed")):
            optimizer: Optimizer = kind(groups, **arguments | options.args)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{options.name} rejected its arguments: {first_line(error)}. Check optim.args."
        ) from error
    except Exception as error:  # DeepSpeed's CUDA errors have no narrower base class
        if kind.__name__ == "FusedAdam":
            warnings.warn(
                f"DeepSpeed's FusedAdam could not be built ({first_line(error)[:200]}). "
                "Using torch's fused AdamW.",
                stacklevel=2,
            )
            arguments["fused"] = fused
            return torch.optim.AdamW(groups, **arguments | options.args)
        raise UserError(
            f"{kind.__name__} could not be built: {first_line(error)[:200]}. It needs a compiler "
            "that suits torch. --optim.name torch.optim.AdamW needs none."
        ) from error
    return optimizer

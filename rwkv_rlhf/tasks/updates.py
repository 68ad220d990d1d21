"""How losses become one optimizer step under each strategy."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DeepSpeedStrategy, ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from rwkv_rlhf.optim import build_optimizer
from rwkv_rlhf.options.run import OptimOptions

Pass = Callable[[], Tensor]
"""Runs the model, and returns its part of the loss. The parts of all ranks add up to the loss."""


def optimizer_for(module: LightningModule, options: OptimOptions) -> Optimizer:
    """The optimizer that suits the module's Trainer, if it has one."""
    strategy = module._trainer.strategy if module._trainer else None
    zero = None
    if isinstance(strategy, DeepSpeedStrategy):
        zero = (strategy.config or {}).get("zero_optimization", {})
    device = strategy.root_device if strategy else module.device
    return build_optimizer(module.named_parameters(), options, device, zero)


def update(module: LightningModule, passes: Sequence[Pass], clip: float) -> float:
    """Makes one step, and returns the gradient's norm before clipping.

    If that is not finite, every rank has skipped the step.
    """
    optimizer = module.trainer.optimizers[0]
    if isinstance(module.trainer.strategy, DeepSpeedStrategy):
        return _deepspeed_update(module, passes)
    return _torch_update(module, optimizer, passes, clip)


def _backward(module: LightningModule, run: Pass) -> None:
    loss = run()
    # Strategies average over the ranks. And a loss that is not finite must spoil the gradient,
    # since that is how the other ranks learn of it.
    loss = loss * (module.trainer.world_size + 0 * loss.detach())
    with torch.autocast(module.device.type, enabled=False):
        module.manual_backward(loss)


def _torch_update(
    module: LightningModule, optimizer: Optimizer, passes: Sequence[Pass], clip: float
) -> float:
    strategy = module.trainer.strategy
    for run in passes[:-1]:
        with (
            strategy.block_backward_sync()
            if isinstance(strategy, ParallelStrategy)
            else nullcontext()
        ):
            _backward(module, run)
    _backward(module, passes[-1])

    scaler = getattr(strategy.precision_plugin, "scaler", None) or torch.GradScaler(enabled=False)
    scaler.unscale_(optimizer)
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    norm = float(torch.nn.utils.clip_grad_norm_(parameters, clip or math.inf))
    if math.isfinite(norm):
        scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return norm


def _deepspeed_update(module: LightningModule, passes: Sequence[Pass]) -> float:
    """DeepSpeed clips by itself, as its config says."""
    engine: Any = module.trainer.strategy.model
    engine.optimizer.check_grad_overflow = True  # in fp32 it is off, and has no setting
    for number, run in enumerate(passes, 1):
        engine.set_gradient_accumulation_boundary(number == len(passes))
        _backward(module, run)
    engine.step()
    return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf

"""How losses become one optimizer step under each strategy, and how its state is stored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DeepSpeedStrategy
from torch import Tensor
from torch.optim import Optimizer

from rwkv_rlhf.distributed.sharding import (
    all_reduce_sum,
    full_tensor,
    is_dtensor,
    is_sharded,
    local_shard,
)
from rwkv_rlhf.optim import build_optimizer
from rwkv_rlhf.optim.extensions import restore_cpu_adam_betas
from rwkv_rlhf.optim.lomo import Lomo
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
    # Under mixed precision, Lightning's own clipping refuses a fused optimizer.
    clips = strategy and module.trainer.gradient_clip_val and "mixed" in module.trainer.precision
    return build_optimizer(module.named_parameters(), options, device, zero, fused=not clips)


def updater_for(module: LightningModule, clip: float) -> "Updater":
    if isinstance(module.trainer.optimizers[0], Lomo):
        return _Fused(module, clip)
    deepspeed = isinstance(module.trainer.strategy, DeepSpeedStrategy)
    return _DeepSpeed(module, clip) if deepspeed else _Torch(module, clip)


class Updater(ABC):
    """Frozen weights are not stored: a resumed run reads them from its base again."""

    def __init__(self, module: LightningModule, clip: float) -> None:
        self.module, self.clip, self.strategy = module, clip, module.trainer.strategy
        self.optimizer = module.trainer.optimizers[0]
        self.trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
        plugin = self.strategy.precision_plugin
        self.scaler = getattr(plugin, "scaler", None) or torch.GradScaler(enabled=False)

    @abstractmethod
    def update(self, passes: Sequence[Pass]) -> float:
        """Makes one step, and returns the gradient's norm before clipping.

        If that is not finite, every rank has skipped the step.
        """

    def release(self) -> None:
        """Has ZeRO-3 let go of the weights that it holds whole, or has fetched ahead."""
        zero = getattr(self.strategy.model, "optimizer", None)
        getattr(zero, "empty_partition_cache", lambda: None)()

    def save(self, folder: Path) -> None:
        if self._owner() != self.module.global_rank:
            return
        optimizer = self.optimizer.state_dict()
        states = optimizer["state"]
        spread = [(i, key) for i in states for key, x in states[i].items() if is_dtensor(x)]
        optimizer["state"] = {index: dict(state) for index, state in states.items()}
        for index, key in spread:
            optimizer["state"][index][key] = local_shard(states[index][key])
        weights = {name: local_shard(x) for name, x in self.trained.items()}
        stored = {"weights": weights, "optimizer": optimizer, "spread": spread}
        with (folder / f"rank-{self._owner()}.pt").open("wb") as file:
            torch.save(stored | {"scaler": self.scaler.state_dict()}, file)

    def load(self, folder: Path) -> None:
        stored = torch.load(folder / f"rank-{self._owner()}.pt", "cpu", weights_only=True)
        self.release()
        for name, x in self.trained.items():
            local_shard(x).copy_(stored["weights"][name])
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        for index, key in stored["spread"]:
            state, spread = stored["optimizer"]["state"][index], torch.zeros_like(parameters[index])
            local_shard(spread).copy_(state[key])
            state[key] = spread
        self.optimizer.load_state_dict(stored["optimizer"])
        self.scaler.load_state_dict(stored["scaler"])

    def _owner(self) -> int:
        return self.module.global_rank if any(map(is_sharded, self.trained.values())) else 0

    def _backward(self, run: Pass, backward: Callable[[Tensor], None] | None = None) -> None:
        loss = run()
        # Strategies average over the ranks. And a loss that is not finite must spoil the gradient,
        # since that is how the other ranks learn of it.
        loss = loss * (self.module.trainer.world_size + 0 * loss.detach())
        with torch.autocast(loss.device.type, enabled=False):
            (backward or self.module.manual_backward)(loss)


class _Torch(Updater):
    def update(self, passes: Sequence[Pass]) -> float:
        unsynced = getattr(self.strategy, "block_backward_sync", nullcontext)
        for run in passes[:-1]:
            with unsynced():
                self._backward(run)
        self._backward(passes[-1])

        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.clip or math.inf)
        if (norm := full_tensor(norm)).isfinite():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return float(norm)


class _DeepSpeed(Updater):
    """It clips by itself, as its config says."""

    def update(self, passes: Sequence[Pass]) -> float:
        engine: Any = self.strategy.model
        engine.optimizer.check_grad_overflow = True  # in fp32 it is off, and has no setting
        engine.optimizer.loss_scaler.raise_error_at_min_scale = False  # our guard saves first
        for number, run in enumerate(passes, 1):
            engine.set_gradient_accumulation_boundary(number == len(passes))
            self._backward(run)
        engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf

    def save(self, folder: Path) -> None:
        engine: Any = self.strategy.model
        self.release()
        engine.save_checkpoint(
            folder, "deepspeed", save_latest=False, exclude_frozen_parameters=True
        )

    def load(self, folder: Path) -> None:
        engine: Any = self.strategy.model
        if not engine.load_checkpoint(folder, "deepspeed", load_module_strict=False)[0]:
            raise OSError(f"DeepSpeed could not read {folder}.")
        restore_cpu_adam_betas(engine.basic_optimizer)


class _Fused(Updater):
    """Updates each parameter as its gradient arrives, and lets the gradient go.

    The norm is known only when all have arrived, so clipping takes a first pass that measures it.
    Without that pass, a gradient that is not finite can only hold back its own parameter.
    """

    optimizer: Lomo

    def __init__(self, module: LightningModule, clip: float) -> None:
        super().__init__(module, clip)
        self._norms: list[float] = []
        self._scale: float | None = None  # None while measuring
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.register_post_accumulate_grad_hook(partial(self._arrive, group))

    def update(self, passes: Sequence[Pass]) -> float:
        (run,) = passes
        if not self.clip:
            return self._sweep(run, 1.0)
        norm = self._sweep(run, None)
        return self._sweep(run, min(self.clip / (norm + 1e-6), 1)) if math.isfinite(norm) else norm

    def _sweep(self, run: Pass, scale: float | None) -> float:
        self._norms, self._scale = [], scale
        self._backward(run, Tensor.backward)
        self.release()
        return math.hypot(*self._norms)

    @torch.no_grad()
    def _arrive(self, group: dict[str, Any], parameter: Tensor) -> None:
        gradient, parameter.grad = full_tensor(parameter.grad).float(), None
        if not is_dtensor(parameter):  # FSDP2 has averaged its own
            gradient = all_reduce_sum(gradient.contiguous()).div_(self.module.trainer.world_size)
        self._norms.append(float(torch.linalg.vector_norm(gradient)))
        if self._scale is not None and math.isfinite(self._norms[-1]):
            self.optimizer.apply(parameter, gradient.mul_(self._scale), group)

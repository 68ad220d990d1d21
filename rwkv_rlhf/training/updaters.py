"""Turns losses into an optimizer update under each strategy, and saves the optimizer state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DeepSpeedStrategy
from torch import Tensor

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.distributed.sharding import full_tensor, is_dtensor, is_sharded, local_shard
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.models.chunks import recording_chunks
from rwkv_rlhf.optim.lomo import Lomo

LossClosure = Callable[[], Tensor]
"""Runs a micro-batch, and returns its share of the loss. The shares are summed over all ranks."""
Hook = Callable[[], None] | None


class WeightUpdater(ABC):
    """The base class that runs the backward passes, clips gradients and steps the optimizer."""

    def __init__(self, trainer: Trainer, max_grad_norm: float) -> None:
        self.trainer, self.max_grad_norm = trainer, max_grad_norm
        self.optimizer = self.trainer.optimizers[0]
        self.trainable = {
            name: parameter
            for name, parameter in trainer.lightning_module.named_parameters()
            if parameter.requires_grad
        }
        self.profiler = self.trainer.profiler  # type: ignore[attr-defined]
        plugin = self.trainer.precision_plugin
        self.grad_scaler = getattr(plugin, "scaler", None) or torch.GradScaler(enabled=False)

    @abstractmethod
    def update(self, closures: Sequence[LossClosure], before_step: Hook = None) -> float:
        """Makes one optimizer update, and returns the gradient's norm before clipping.

        If the norm is not finite, every rank has skipped the update.
        """

    def release_gathered_weights(self) -> None:
        """Frees the full weights that ZeRO-3 has gathered or prefetched, if there are any."""
        zero_optimizer = getattr(self.trainer.strategy.model, "optimizer", None)
        getattr(zero_optimizer, "empty_partition_cache", lambda: None)()

    def save_state(self, folder: Path) -> None:
        """Saves the trainable weights, the optimizer state and the gradient scaler to `folder`.

        Frozen weights are left out, since a resume reads them from the base model.
        """
        if self._shard_rank() != self.trainer.global_rank:
            return
        optimizer = self.optimizer.state_dict()
        states = optimizer["state"] = {
            index: dict(state) for index, state in optimizer["state"].items()
        }
        sharded_keys = [
            (index, key)
            for index in states
            for key in states[index]
            if is_dtensor(states[index][key])
        ]
        for index, key in sharded_keys:
            states[index][key] = local_shard(states[index][key])
        stored = {
            "weights": {name: local_shard(parameter) for name, parameter in self.trainable.items()},
            "optimizer": optimizer,
            "spread": sharded_keys,
            "scaler": self.grad_scaler.state_dict(),
        }
        with (folder / f"rank-{self._shard_rank()}.pt").open("wb") as file:
            torch.save(stored, file)

    def load_state(self, folder: Path) -> None:
        """Restores the trainable weights and the optimizer state that `save_state` wrote."""
        stored = torch.load(folder / f"rank-{self._shard_rank()}.pt", "cpu", weights_only=True)
        if unmatched := sorted(stored["weights"].keys() ^ self.trainable.keys()):
            raise UserError(f"{folder} does not fit this run's weights: {join_first(unmatched)}.")
        self.release_gathered_weights()
        for name, parameter in self.trainable.items():
            local_shard(parameter).copy_(stored["weights"][name])
        parameters = [
            parameter for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        for index, key in stored["spread"]:
            state, sharded = (
                stored["optimizer"]["state"][index],
                torch.zeros_like(parameters[index]),
            )
            local_shard(sharded).copy_(state[key])
            state[key] = sharded
        self.optimizer.load_state_dict(stored["optimizer"])
        self.grad_scaler.load_state_dict(stored["scaler"])

    def _shard_rank(self) -> int:
        """Returns the rank whose file holds this rank's state: itself if sharded, else rank 0."""
        return self.trainer.global_rank if any(map(is_sharded, self.trainable.values())) else 0

    def _backward_passes(self, closures: Sequence[LossClosure]) -> Iterator[tuple[Tensor, bool]]:
        """Yields each scalar to backpropagate, and whether it is the update's last.

        A micro-batch that was cut gives one for each of its chunks.
        """
        for number, closure in enumerate(closures, 1):
            with recording_chunks() as replays:
                loss = self._forward(closure)
            is_last = number == len(closures)
            yield loss, is_last and not replays
            for done, replay in enumerate(replays, 1):
                yield self._forward(replay), is_last and done == len(replays)

    def _forward(self, closure: LossClosure) -> Tensor:
        with self.profiler.profile("forward"):
            loss = closure()
        # Strategies average over the ranks, so scale by their number to get a sum. `0 * loss` turns
        # a non-finite loss into a NaN gradient, which is how the other ranks learn of it.
        return loss * (self.trainer.world_size + 0 * loss.detach())

    def _backward(self, loss: Tensor, backward: Callable[[Tensor], None] | None = None) -> None:
        with torch.autocast(loss.device.type, enabled=False):
            (backward or self.trainer.lightning_module.manual_backward)(loss)

    def _call_before_optimizer_step_hooks(self, before_step: Hook) -> None:
        if before_step:
            before_step()
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            callback.on_before_optimizer_step(
                self.trainer, self.trainer.lightning_module, self.optimizer
            )


class TorchUpdater(WeightUpdater):
    """Updates the weights with a PyTorch optimizer, on one device or under DDP or FSDP2."""

    def update(self, closures: Sequence[LossClosure], before_step: Hook = None) -> float:
        no_sync = getattr(self.trainer.strategy, "block_backward_sync", nullcontext)
        for loss, is_last in self._backward_passes(closures):
            with nullcontext() if is_last else no_sync():
                self._backward(loss)

        self.grad_scaler.unscale_(self.optimizer)
        self._call_before_optimizer_step_hooks(before_step)
        with self.profiler.profile("optimizer_step"):
            norm = torch.nn.utils.clip_grad_norm_(
                self.trainable.values(), self.max_grad_norm or math.inf
            )
            if (norm := full_tensor(norm)).isfinite():
                self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        self.optimizer.zero_grad()
        return float(norm)


class DeepSpeedUpdater(WeightUpdater):
    """Updates the weights through the DeepSpeed engine, which clips as its own config says."""

    def update(self, closures: Sequence[LossClosure], before_step: Hook = None) -> float:
        engine: Any = self.trainer.strategy.model
        compat.skip_deepspeed_steps_that_overflow(engine)
        for loss, is_last in self._backward_passes(closures):
            engine.set_gradient_accumulation_boundary(is_last)
            self._backward(loss)
        self._call_before_optimizer_step_hooks(before_step)
        with self.profiler.profile("optimizer_step"):
            engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf

    def save_state(self, folder: Path) -> None:
        engine: Any = self.trainer.strategy.model
        self.release_gathered_weights()
        engine.save_checkpoint(
            folder, "deepspeed", save_latest=False, exclude_frozen_parameters=True
        )

    def load_state(self, folder: Path) -> None:
        engine: Any = self.trainer.strategy.model
        if not engine.load_checkpoint(folder, "deepspeed", load_module_strict=False)[0]:
            raise OSError(f"DeepSpeed could not read {folder}.")
        compat.restore_cpu_adam_betas(engine.basic_optimizer)


class FusedBackwardUpdater(WeightUpdater):
    """Updates each parameter as soon as its gradient is ready, and frees the gradient (LOMO).

    The total norm is known only after the whole backward pass, so clipping needs an extra forward
    and backward pass first. Without clipping, a gradient that is not finite skips the update of its
    own parameter only.
    """

    optimizer: Lomo

    def __init__(self, trainer: Trainer, max_grad_norm: float) -> None:
        super().__init__(trainer, max_grad_norm)
        self._grad_norms: list[float] = []
        self._clip_factor: float | None = None  # None while only the norm is wanted
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, group))

    def update(self, closures: Sequence[LossClosure], before_step: Hook = None) -> float:
        assert not before_step, "the weights change during the backward pass"
        (closure,) = closures
        if not self.max_grad_norm:
            return self._run_with_hooks(closure, 1.0)
        norm = self._run_with_hooks(closure, None)
        if not math.isfinite(norm):
            return norm
        return self._run_with_hooks(closure, min(self.max_grad_norm / (norm + 1e-6), 1))

    def _run_with_hooks(self, closure: LossClosure, clip_factor: float | None) -> float:
        self._grad_norms, self._clip_factor = [], clip_factor
        self._backward(self._forward(closure), Tensor.backward)
        self.release_gathered_weights()
        return math.hypot(*self._grad_norms)

    @torch.no_grad()
    def _on_gradient(self, group: dict[str, Any], parameter: Tensor) -> None:
        gradient, parameter.grad = full_tensor(parameter.grad).float(), None
        if not is_dtensor(parameter):  # FSDP2 has averaged its own
            gradient = all_reduce_sum(gradient.contiguous()).div_(self.trainer.world_size)
        self._grad_norms.append(float(torch.linalg.vector_norm(gradient)))
        if self._clip_factor is not None and math.isfinite(self._grad_norms[-1]):
            self.optimizer.apply(parameter, gradient.mul_(self._clip_factor), group)


def build_weight_updater(trainer: Trainer, max_grad_norm: float) -> WeightUpdater:
    """Returns the updater for the Trainer's strategy and optimizer.

    A `max_grad_norm` of 0 disables gradient clipping.
    """
    if isinstance(trainer.optimizers[0], Lomo):
        return FusedBackwardUpdater(trainer, max_grad_norm)
    if isinstance(trainer.strategy, DeepSpeedStrategy):
        return DeepSpeedUpdater(trainer, max_grad_norm)
    return TorchUpdater(trainer, max_grad_norm)

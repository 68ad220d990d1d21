"""Where other libraries' private API is used: here, and in `sharding.py` and `zero.py` beside it.

After an upgrade of one of them, look here first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

# peft's public switch also flips requires_grad, which a sharded model must not see.
PEFT_ACTIVE_ADAPTERS = "_active_adapter"
_DEEPSPEED_OPS = ("cpu_adam", "fused_adam", "cpu_adagrad", "cpu_lion", "fused_lion", "fused_lamb")


def attached_trainer(module: "LightningModule") -> "Trainer | None":
    """`module.trainer`, which raises where this returns None."""
    return module._trainer


@contextmanager
def no_copy_to_host_at_teardown(module: "LightningModule") -> Iterator[None]:
    """Lightning ends by moving the model and the optimizer to the CPU, where they may not fit."""
    from pytorch_lightning.strategies import strategy

    move_optimizers = vars(strategy)["_optimizers_to_device"]

    def move_unless_to_host(optimizers: Any, device: torch.device) -> None:
        if device.type != "cpu":
            move_optimizers(optimizers, device)

    vars(strategy)["_optimizers_to_device"], vars(module)["cpu"] = (
        move_unless_to_host,
        lambda: module,
    )
    try:
        yield
    finally:
        vars(strategy)["_optimizers_to_device"] = move_optimizers
        del vars(module)["cpu"]


def set_max_steps(trainer: "Trainer", steps: int) -> None:
    """The run's length follows from the world size, which only a finished Trainer knows."""
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_global_step(trainer: "Trainer", step: int) -> None:
    """Lightning would count optimizer updates, of which a step may have several, or none."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    progress.ready = progress.completed = step


def restore_progress(trainer: "Trainer", step: int, epoch: int) -> None:
    """Sets Lightning's counters as they were after that many steps and whole epochs."""
    set_global_step(trainer, step)
    epochs, batches = trainer.fit_loop.epoch_progress, trainer.fit_loop.epoch_loop
    batches._batches_that_stepped = step
    trackers: list[tuple[Any, int]] = [
        (batches.batch_progress.total, step),
        (epochs.total, epoch),
        (epochs.current, epoch),
    ]
    for tracker, count in trackers:
        tracker.ready = tracker.started = tracker.processed = tracker.completed = count


def step_in_progress(trainer: "Trainer") -> int:
    """Counted from 1. It holds from before a step's first hook until after its validation."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped + 1


def set_log_interval(trainer: "Trainer", steps: int) -> None:
    """Lightning reads it anew at each step."""
    trainer.log_every_n_steps = steps  # type: ignore[attr-defined]


def clear_logged_metrics(trainer: "Trainer", hook: str) -> None:
    """Or Lightning would repeat to the loggers what an earlier step logged from that hook."""
    trainer.fit_loop.epoch_loop._results.reset(fx=hook)


class SingleProcessWithoutLauncher:
    """For a distributed strategy. With a launcher, Lightning would refuse it in a notebook."""

    def _configure_launcher(self: Any) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()  # type: ignore[misc]


def disable_deepspeed_shared_memory_op() -> None:
    """It takes over a minute to build, and gloo does its job."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def skip_deepspeed_steps_that_overflow(engine: Any) -> None:
    """In any precision, and however many: the caller counts them, and saves before it stops."""
    engine.optimizer.check_grad_overflow = True  # in fp32 it is off, and has no setting
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


@contextmanager
def extension_build_lock(builds: bool = True) -> Iterator[None]:
    """A killed build of a DeepSpeed op leaves torch's lock file, which blocks the next for ever.

    Builds take turns here by a lock that dies with its process, so any of torch's is stale.
    """
    if not builds:
        yield
        return
    from filelock import FileLock
    from torch.utils.cpp_extension import _get_build_directory

    root = Path(_get_build_directory(_DEEPSPEED_OPS[0], verbose=False)).parent
    with FileLock(root / "rwkv_rlhf.lock"):
        for name in _DEEPSPEED_OPS:
            (root / name / "lock").unlink(missing_ok=True)
        yield


def restore_cpu_adam_betas(optimizer: Any) -> None:
    """CPUAdam keeps the powers of its betas in C++, as running products that no checkpoint holds.

    Stepping a scrap tensor as often gives them the very same rounding.
    """
    if not hasattr(optimizer, "ds_opt_adam"):
        return
    group, scrap = optimizer.param_groups[0], torch.zeros(4, 1)
    steps = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    for step in range(1, steps + 1):
        settings = (0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"])
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *scrap)


def call_before_threads_are_joined(function: Callable[[], None]) -> None:
    """At the interpreter's exit. `atexit` would come after that, and so never if a thread hangs."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


@contextmanager
def dynamic_compile_settings() -> Iterator[None]:
    """For `torch.compile` to make one graph for all sizes, and to fail in the forward pass."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch.fx.experimental import _config as shapes

    with (
        # There is a graph for each kind of block and call: training, frozen, sampling. DDP's own
        # splitting of graphs is for whole models.
        dynamo.patch(recompile_limit=64, optimize_ddp=False),
        # A block's floats are constants. Dynamo would find that out only by tracing it twice.
        dynamo.patch(specialize_float=True),
        functorch.patch(force_non_lazy_backward_lowering=True),
        # Or sizes that are equal, or 1, by chance would be taken to be so always.
        shapes.patch(use_duck_shape=False, backed_size_oblivious=True),  # type: ignore[attr-defined]
    ):
        yield


def compile_error_class() -> type[Exception]:
    """The base of the errors of `torch.compile` itself."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def set_attention_implementation(config: Any, name: str) -> None:
    """Of a transformers model that has been built from that config."""
    config._attn_implementation = name


def dataset_digest(dataset: Any) -> str:
    """Changes when the content of a `datasets.Dataset` does."""
    return str(dataset._fingerprint)

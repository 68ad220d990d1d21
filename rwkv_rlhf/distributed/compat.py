"""Wrappers around the private APIs of torch, Lightning, DeepSpeed and other libraries.

Only this module, `sharding.py` and `zero.py` use private APIs. After upgrading one of those
libraries, look here first.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed import distributed_c10d as c10d

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer

# peft's public switch also flips requires_grad, which a sharded model must not see.
PEFT_ACTIVE_ADAPTERS = "_active_adapter"
_DEEPSPEED_OPS = ("cpu_adam", "fused_adam", "cpu_adagrad", "cpu_lion", "fused_lion", "fused_lamb")


def attached_trainer(module: "LightningModule") -> "Trainer | None":
    """Returns the module's Trainer, or None if it has none (where `module.trainer` would raise)."""
    return module._trainer


@contextmanager
def no_copy_to_host_at_teardown(module: "LightningModule") -> Iterator[None]:
    """Stops Lightning from moving the model and optimizer to the CPU when training ends.

    They may not fit in the CPU's memory.
    """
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
    """Sets `max_steps` on a Trainer that has already been built.

    The run's length depends on the world size, which is known only once the Trainer exists.
    """
    trainer.fit_loop.epoch_loop.max_steps = steps


def set_global_step(trainer: "Trainer", step: int) -> None:
    """Sets `trainer.global_step`.

    Lightning would count optimizer updates instead, but one training step may make several updates,
    or none.
    """
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    progress.ready = progress.completed = step


def restore_progress(trainer: "Trainer", step: int, epoch: int) -> None:
    """Sets Lightning's progress counters to `step` completed steps and `epoch` completed epochs."""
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
    """Returns the number of the current training step, counted from 1.

    The number stays the same from before the step's first hook until after its validation.
    """
    return trainer.fit_loop.epoch_loop._batches_that_stepped + 1


def set_log_interval(trainer: "Trainer", steps: int) -> None:
    """Changes the Trainer's `log_every_n_steps`, which takes effect at once, even during a run."""
    trainer.log_every_n_steps = steps  # type: ignore[attr-defined]


def clear_logged_metrics(trainer: "Trainer", hook: str) -> None:
    """Clears the metrics logged from a hook, so that Lightning does not log stale values again."""
    trainer.fit_loop.epoch_loop._results.reset(fx=hook)


class SingleProcessWithoutLauncher:
    """A mixin that makes a distributed strategy skip its launcher when there is only one process.

    Lightning would refuse to run a strategy with a launcher in a notebook.
    """

    def _configure_launcher(self: Any) -> None:
        if self.num_processes * self.num_nodes > 1:
            super()._configure_launcher()  # type: ignore[misc]


def set_collective_timeout(strategy: Any, timeout: timedelta) -> None:
    """Sets how long a collective may wait, in the process groups that exist and in the strategy's.

    Lightning takes no timeout for a strategy that it chooses itself, and DeepSpeed passes none to
    the groups that it adds.
    """
    strategy._timeout = timeout
    for group in c10d._world.pg_map:
        c10d._set_pg_timeout(timeout, group)


def disable_deepspeed_shared_memory_op() -> None:
    """Stops DeepSpeed from building its shared-memory communication op for CPUs.

    The op takes over a minute to build, and gloo does the same job.
    """
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def skip_deepspeed_steps_that_overflow(engine: Any) -> None:
    """Makes DeepSpeed skip every update with non-finite gradients, in any precision.

    DeepSpeed then never raises for repeated overflows. The caller counts the skipped updates, and
    saves before it stops the run.
    """
    engine.optimizer.check_grad_overflow = True  # in fp32 it is off, and has no setting
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


@contextmanager
def extension_build_lock(builds: bool = True) -> Iterator[None]:
    """Serialises builds of DeepSpeed's ops, and removes lock files left by killed builds.

    A killed build leaves torch's lock file behind, which would block the next build forever. This
    lock is released when its process dies, so any torch lock file found while holding it is stale.
    Does nothing if `builds` is false.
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
    """Restores DeepSpeed CPUAdam's bias correction after loading a checkpoint.

    CPUAdam keeps the powers of its betas in C++, as running products that no checkpoint holds.
    Replaying the same number of steps on a dummy tensor reproduces them with identical rounding.
    Other optimizers are left unchanged.
    """
    if not hasattr(optimizer, "ds_opt_adam"):
        return
    group, scrap = optimizer.param_groups[0], torch.zeros(4, 1)
    steps = max((int(state["step"]) for state in optimizer.state.values()), default=0)
    for step in range(1, steps + 1):
        settings = (0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"])
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *scrap)


def call_before_threads_are_joined(function: Callable[[], None]) -> None:
    """Registers `function` to run at interpreter exit, before Python waits for other threads.

    An `atexit` handler runs after that wait, so it would never run if a thread hangs.
    """
    threading._register_atexit(function)  # type: ignore[attr-defined]


@contextmanager
def dynamic_compile_settings() -> Iterator[None]:
    """Configures `torch.compile` to build one graph for all input sizes.

    The backward graph is compiled at once too, so that any compile error is raised in the forward
    pass.
    """
    with ExitStack() as stack:
        for patch in _compile_patches():
            stack.enter_context(patch)
        yield


@cache
def _compile_patches() -> list[Any]:
    """Builds the patches once, because each leaves a class and a ContextVar behind."""
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    lenient = "mix_order_reduction_non_strict_mode"
    return [
        # There is a graph for each kind of block and call: training, frozen, sampling. DDP's own
        # splitting of graphs is for whole models.
        dynamo.patch(recompile_limit=64, optimize_ddp=False),
        # A block's floats are constants. Dynamo would find that out only by tracing it twice.
        dynamo.patch(specialize_float=True),
        functorch.patch(force_non_lazy_backward_lowering=True),
        # Otherwise the graph would specialise on sizes that happen to be equal, or to be 1.
        shapes.patch(use_duck_shape=False, backed_size_oblivious=True),  # type: ignore[attr-defined]
        # Otherwise a GPU's backward graph would be compiled again at several numbers of tokens.
        inductor.patch({f"triton.{lenient}": True} if hasattr(inductor.triton, lenient) else {}),
    ]


def compile_error_class() -> type[Exception]:
    """Returns the base class of the errors that `torch.compile` itself raises."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def set_attention_implementation(config: Any, name: str) -> None:
    """Switches the attention function of a transformers model already built from `config`."""
    config._attn_implementation = name


def dataset_digest(dataset: Any) -> str:
    """Returns a `datasets.Dataset`'s fingerprint, which changes when its content does."""
    return str(dataset._fingerprint)

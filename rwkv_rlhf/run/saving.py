"""The one saver: checkpoints, stopping on a signal, and `final/`."""

import math
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback
from safetensors import SafetensorError
from torch import Tensor, nn

from rwkv_rlhf import console
from rwkv_rlhf.distributed.sharding import all_reduce_sum
from rwkv_rlhf.errors import RewardError, TrainingError, first_line
from rwkv_rlhf.options.run import CheckpointOptions
from rwkv_rlhf.run.checkpoint import Checkpoint
from rwkv_rlhf.run.folder import RunFolder
from rwkv_rlhf.run.reporting import Reporter
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.ranks import all_gather_object
from rwkv_rlhf.tasks.task import Task


class _SaveError(TrainingError):
    """Writing has failed, so writing the last good weights would not help."""


class Saver(Callback):
    def __init__(
        self,
        task: Task,
        folder: RunFolder,
        options: CheckpointOptions,
        identity: Mapping[str, Any],
        reporter: Reporter,
    ) -> None:
        self.reporter, self.best = reporter, -math.inf
        self.task, self.folder, self.options, self.identity = task, folder, options, identity
        self.stopped_by = 0  # the signal on which all ranks agreed to stop
        self.rescued = ""  # after a failure, what was kept
        self._received = 0

    def recall(self, start: Checkpoint) -> None:
        stored = start.read()
        self.best = -math.inf if stored["best"] is None else stored["best"]
        for name in stored["task"].keys() & self.task.remembered:
            setattr(self.task, name, stored["task"][name])

    def on_train_start(self, *_: Any) -> None:
        # Lightning puts the earlier handlers back when it tears down.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_signal)

    def on_train_batch_end(self, *_: Any) -> None:
        task = self.task
        received = [self._received == number for number in (signal.SIGINT, signal.SIGTERM)]
        interrupted, terminated = all_reduce_sum(
            torch.tensor(received, device=task.device).int()
        ).tolist()
        merit = self._merit()
        if improved := self.options.keep_best and merit is not None and merit > self.best:
            self.best = merit or 0.0
        finished = task.done >= task.plan.steps
        if not finished and (interrupted or terminated):
            self.stopped_by = signal.SIGTERM if terminated else signal.SIGINT
            task.trainer.should_stop = True
        if finished:
            with torch.no_grad(), task.trainer.precision_plugin.val_step_context():
                task.verify()
            self.save_checkpoint()
            self._save_final()
        elif self.stopped_by or improved or task.done % self.options.every == 0:
            with task.trainer.precision_plugin.val_step_context():
                Task.verify(task)  # a ruined checkpoint must not push out a sound one
            self.save_checkpoint()

    def on_exception(self, _: Any, __: Any, error: BaseException) -> None:
        """All ranks raise a TrainingError together, so they can still save together."""
        task = self.task
        if isinstance(error, RewardError):
            self.save_checkpoint()
            self.rescued = (
                f"\nThe run is saved in {self.folder.checkpoint(task.done).path}. "
                "Mend the reward, and run the same command with --resume auto."
            )
        elif isinstance(error, TrainingError):
            writable = not isinstance(error, _SaveError)
            if writable and (weights := task.last_good()) is not None:
                if task.global_rank == 0:
                    task.write(self.folder.last_good, weights)
                self.rescued = f"\nThe last good weights are in {self.folder.last_good}."
            elif kept := self.folder.checkpoints():
                self.rescued = f"\nThe newest checkpoint is {kept[-1].path}."
            task.trainer.strategy.barrier()

    def save_checkpoint(self) -> None:
        task, strategy = self.task, self.task.trainer.strategy
        target = self.folder.checkpoint(task.done).path
        if strategy.broadcast(target.exists()):  # the one that this run resumed from
            return
        staged, weights = Checkpoint(atomic.staging_path(target)), task.weights()
        if task.global_rank == 0:
            for unfinished in target.parent.glob(".*"):
                atomic.remove(unfinished)

        def finish() -> None:
            task.write(staged.model, weights)
            best = self.best if math.isfinite(self.best) else None
            about = {"step": task.done, "merit": self._merit(), "best": best}
            remembered = {name: getattr(task, name) for name in task.remembered}
            staged.describe(about | {"task": remembered, "identity": self.identity})
            atomic.commit(target)
            self.folder.prune(self.options.keep, self.options.keep_best)

        strategy.barrier()
        self._together(lambda: staged.state.mkdir(parents=True, exist_ok=True), staged.path)
        self._together(lambda: task.updater.save(staged.state), staged.path)
        self._together(finish if task.global_rank == 0 else lambda: None, staged.path)

    def _together(self, write: Callable[[], None], staged: Path) -> None:
        """If any rank fails to write, all stop, and what was written so far is removed."""
        problem = None
        try:
            write()
        except _SaveError as error:
            problem = str(error)
        except (OSError, RuntimeError, SafetensorError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            problem = (
                f"Saving failed: {first_line(cause)}. Make room, and go on with --resume auto."
            )
        if problem := next(filter(None, all_gather_object(problem)), None):
            if self.task.global_rank == 0:
                atomic.remove(staged)
            raise _SaveError(problem)

    def _merit(self) -> float | None:
        name, sign = self.task.merit
        value = self.reporter.validated.get(self.task.done, {}).get(name)
        return sign * value if value is not None and math.isfinite(value) else None

    @torch.no_grad()
    def _save_final(self) -> None:
        task = self.task
        with task.trainer.precision_plugin.val_step_context():
            live = task.probe(task.model).float().cpu()
        weights = task.weights()

        def write() -> None:
            with atomic.writing(self.folder.final) as staged:
                task.write(staged, weights)
                self._compare(task.read(staged), task.backbone.merge_weights(weights), live)

        staging = atomic.staging_path(self.folder.final)
        self._together(write if task.global_rank == 0 else lambda: None, staging)

    def _compare(self, stored: nn.Module, weights: Weights, live: Tensor) -> None:
        exact = all(
            torch.equal(x.float(), weights[name].float()) for name, x in stored.state_dict().items()
        )
        rounded = self.task.trainer.precision != "32-true"
        bound = (0.2 if rounded else 0.01) * max(live.abs().max().item(), 1)
        gap = (self.task.probe(stored) - live).abs().max().item()
        if not (exact and gap <= bound):
            raise _SaveError(
                "The saved model does not match the trained one (its weights "
                f"{'match' if exact else 'differ'}, and its outputs differ by {gap:.3g}), "
                "so final/ was not written."
            )

    def _on_signal(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        console.info("Saving a checkpoint after this step. Ctrl-C twice stops at once.", "yellow")

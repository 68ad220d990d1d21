"""The one saver: checkpoints, stopping on a signal, and `final/`."""

import signal
import threading
from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.errors import RewardError, TrainingError
from rwkv_rlhf.options.run import CheckpointOptions
from rwkv_rlhf.run.folder import Checkpoint, RunFolder
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.ranks import summed
from rwkv_rlhf.tasks.task import Task


class _MismatchError(TrainingError):
    """The model was not written as it is, so writing it elsewhere would not help."""


class Saver(Callback):
    def __init__(
        self, task: Task, folder: RunFolder, options: CheckpointOptions, identity: Mapping[str, Any]
    ) -> None:
        self.task, self.folder, self.options, self.identity = task, folder, options, identity
        self.stopped_by = 0  # the signal on which all ranks agreed to stop
        self.rescued = ""  # after a failure, what was kept
        self._received = 0

    def on_train_start(self, *_: Any) -> None:
        # Lightning puts the earlier handlers back when it tears down.
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, self._on_signal)

    def on_train_batch_end(self, *_: Any) -> None:
        task = self.task
        received = [self._received == number for number in (signal.SIGINT, signal.SIGTERM)]
        interrupted, terminated = summed(torch.tensor(received, device=task.device).int()).tolist()
        finished = task.done >= task.plan.steps
        if not finished and (interrupted or terminated):
            self.stopped_by = signal.SIGTERM if terminated else signal.SIGINT
            task.trainer.should_stop = True
        if finished:
            with torch.no_grad(), task.trainer.precision_plugin.val_step_context():
                task.verify()
            self.save_checkpoint()
            self._save_final()
        elif self.stopped_by or task.done % self.options.every == 0:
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
            writable = not isinstance(error, _MismatchError)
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
        staged = Checkpoint(atomic.staging(target))
        if task.global_rank == 0:
            for unfinished in target.parent.glob(".*"):
                atomic.remove(unfinished)
            staged.path.mkdir(parents=True)
        strategy.barrier()
        task.trainer.save_checkpoint(staged.state, weights_only=False)
        if task.global_rank == 0:
            staged.describe(task.done, self.identity)
            atomic.commit(target)
            for old in self.folder.checkpoints()[: -self.options.keep]:
                atomic.discard(old.path)
        strategy.barrier()

    @torch.no_grad()
    def _save_final(self) -> None:
        task = self.task
        live, weights = task.probe(task.model).float().cpu(), task.weights()
        problem = self._write_final(weights, live) if task.global_rank == 0 else None
        if problem := task.trainer.strategy.broadcast(problem):
            raise _MismatchError(problem)

    def _write_final(self, weights: Weights, live: Tensor) -> str | None:
        """Says what is wrong, if the model does not read back as it is."""
        try:
            with atomic.writing(self.folder.final) as staged:
                self.task.write(staged, weights)
                stored = self.task.read(staged)
                exact = all(
                    torch.equal(x, weights[name].float()) for name, x in stored.state_dict().items()
                )
                halved = any(x.dtype.itemsize == 2 for x in weights.values())
                bound = (0.2 if halved else 0.01) * max(live.abs().max().item(), 1)
                gap = (self.task.probe(stored) - live).abs().max().item()
                if not (exact and gap <= bound):
                    raise TrainingError(
                        "The saved model does not match the trained one (its weights "
                        f"{'match' if exact else 'differ'}, and its outputs differ by {gap:.3g}), "
                        "so final/ was not written."
                    )
        except TrainingError as error:
            return str(error)
        return None

    def _on_signal(self, number: int, _: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        console.say("Saving a checkpoint after this step. Ctrl-C twice stops at once.", "yellow")

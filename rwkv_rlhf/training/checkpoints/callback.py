"""When a run saves: at intervals, at its best, on a signal, after a failure, and at its end."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from rwkv_rlhf import console
from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.errors import RewardError, TrainingError
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.storage.checkpoint import Checkpoint, CheckpointMetadata
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.checkpoints.best_value import BestValue
from rwkv_rlhf.training.checkpoints.fingerprint import FINGERPRINT_VERSION
from rwkv_rlhf.training.checkpoints.saving import SaveError, save_checkpoint, save_final_model
from rwkv_rlhf.training.checkpoints.signals import STOP_SIGNALS, StopSignalHandler
from rwkv_rlhf.training.checkpoints.verification import SavedModelVerifier
from rwkv_rlhf.training.module import TrainingModule


def describe_plan(options: RunOptions, planned_steps: int) -> str:
    """Returns a text that changes with the run's length and with its callbacks."""
    return to_json([planned_steps, hide_in_options(options.trainer.callbacks, "trainer.callbacks")])


def steps_to_take(options: RunOptions, planned_steps: int, resume_from: Checkpoint | None) -> int:
    """A run that a callback stopped is finished, unless its length or its callbacks change."""
    stored = resume_from.read_metadata() if resume_from else None
    if stored and stored.stopped_plan == describe_plan(options, planned_steps):
        console.info(
            "A callback has stopped this run, so it takes no more steps. To train on, change its "
            "length or trainer.callbacks."
        )
        return stored.step
    return planned_steps


class StoppedBySignalError(Exception):
    """Leaves `Trainer.fit`, which would turn a KeyboardInterrupt into `sys.exit`."""


class CheckpointCallback(Callback):
    """It saves before the next step starts, so after validation and all other callbacks."""

    def __init__(
        self, module: TrainingModule, takeover: TakeoverPlan, fingerprint: dict[str, Any]
    ) -> None:
        self.module, self.folder, self.fingerprint = module, takeover.folder, fingerprint
        self.options = module.options.checkpoint
        self.best = BestValue(module, takeover)
        self.recovery_hint = ""  # after a failure, what was kept
        self.stop_signal = 0  # on which the ranks have agreed, with a checkpoint saved
        self._first_step = module.completed_steps
        self._verifier = (
            SavedModelVerifier(module)
            if module.context.trainer_setup.trainer.is_global_zero
            else None
        )
        self._signals = StopSignalHandler(self._on_stop_signal)

    def on_train_start(self, *_: Any) -> None:
        self._signals.install()

    def on_train_batch_start(self, *_: Any) -> None:
        step, stop_signal = self.module.completed_steps, self._signal_on_any_rank()
        is_due = self._update_best() or step % self.options.every == 0
        if stop_signal or (is_due and step > self._first_step):
            self.module.check_finite()  # a ruined checkpoint must not push out a sound one
            self._save_checkpoint()
        if stop_signal:
            self.stop_signal = stop_signal
            raise StoppedBySignalError

    def on_train_end(self, trainer: Trainer, *_: Any) -> None:
        self._update_best()
        with torch.no_grad(), trainer.precision_plugin.val_step_context():
            self.module.finish_training()
            self.module.check_final_model()
        context = self.module.context
        stopped_early = self.module.completed_steps < context.planned_steps
        self._save_checkpoint(
            describe_plan(context.options, context.planned_steps) if stopped_early else None
        )
        save_final_model(self.module, self.folder, self._verifier)

    def on_exception(self, trainer: Trainer, _: LightningModule, error: BaseException) -> None:
        # All ranks raise these errors together, so they can still save together.
        if isinstance(error, RewardError) or is_unknown_monitor_error(error):
            self._save_checkpoint()
            self.stop_signal = self._signal_on_any_rank()
            saved = self.folder.checkpoint(self.module.completed_steps).path
            culprit = "reward" if isinstance(error, RewardError) else "callback"
            self.recovery_hint = (
                f"\nThe run is saved in {saved}. "
                f"Fix the {culprit}, and run the same command with --resume auto."
            )
        elif isinstance(error, TrainingError):
            weights = None if isinstance(error, SaveError) else self.module.last_good_weights()
            if weights is not None:
                if trainer.is_global_zero:
                    self.module.model.write(self.folder.claim(self.folder.last_good), weights)
                self.recovery_hint = f"\nThe last good weights are in {self.folder.last_good}."
            elif kept := self.folder.checkpoints():
                self.recovery_hint = f"\nThe newest checkpoint is {kept[-1].path}."
            trainer.strategy.barrier()

    def _save_checkpoint(self, stopped_plan: str | None = None) -> None:
        module = self.module
        target = self.folder.checkpoint(module.completed_steps).path
        if module.trainer.strategy.broadcast(
            Checkpoint(target).was_written_by_a_run()
        ):  # resumed from
            return
        metadata = CheckpointMetadata(
            step=module.completed_steps,
            signed_monitor_value=self.best.current(),
            best_signed_monitor_value=self.best.value,
            best_criterion=self.best.criterion,
            best_since=self.best.since,
            stopped_plan=stopped_plan,
            training_state=module.training_state(),
            fingerprint=self.fingerprint,
            fingerprint_version=FINGERPRINT_VERSION,
        )
        save_checkpoint(module, target, metadata)
        if module.global_rank == 0:
            self.folder.prune_checkpoints(
                self.options.keep, self.best.since if self.options.keep_best else None
            )

    def _update_best(self) -> bool:
        return self.options.keep_best and self.best.update()

    def _on_stop_signal(self) -> None:
        console.info("Saving a checkpoint after this step. Ctrl-C twice stops at once.", "yellow")
        self.module.on_stop_signal()

    def _signal_on_any_rank(self) -> int:
        received = [self._signals.received == number for number in STOP_SIGNALS]
        counts = all_reduce_sum(torch.tensor(received, device=self.module.device).int()).tolist()
        return next(
            (number for number, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0
        )


def is_unknown_monitor_error(error: BaseException) -> bool:
    """Whether EarlyStopping has found that its metric is not logged."""
    return type(error) is RuntimeError and str(error).startswith("Early stopping conditioned on")

"""The Lightning callback that saves a run's checkpoints and its final model."""

from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from rwkv_rlhf import console
from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.errors import RewardError, TrainingError
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.storage.checkpoint import CheckpointMetadata
from rwkv_rlhf.training.checkpoints.best_value import BestValue
from rwkv_rlhf.training.checkpoints.fingerprint import FINGERPRINT_VERSION, describe_plan
from rwkv_rlhf.training.checkpoints.model_card import model_card
from rwkv_rlhf.training.checkpoints.saving import SaveError, save_checkpoint, save_final_model
from rwkv_rlhf.training.checkpoints.signals import STOP_SIGNALS, StopSignalHandler
from rwkv_rlhf.training.checkpoints.verification import SavedModelVerifier, probe_live_model
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import TrainingModule


class StoppedBySignalError(Exception):
    """Raised to leave `Trainer.fit` after a stop signal, once a checkpoint is saved.

    KeyboardInterrupt is not used, because Lightning would turn it into `sys.exit`.
    """


class CheckpointCallback(Callback):
    """Saves at intervals, on a new best metric, on a signal, after a failure and at the end.

    A step's checkpoint is written just before the next step starts, and so after validation and all
    other callbacks.
    """

    def __init__(
        self,
        context: RunContext,
        logger: RunFolderLogger,
        fingerprint: dict[str, Any],
        best: BestValue,
        verifier: SavedModelVerifier | None,
    ) -> None:
        """Sets up the callback. `verifier` is None on every rank but rank 0."""
        self._context, self._options = context, context.options.checkpoint
        self._logger, self._folder = logger, logger.folder
        self._fingerprint, self._best, self._verifier = fingerprint, best, verifier
        self.recovery_hint = ""  # after a failure, tells the user what was saved
        self.stop_signal = 0  # the signal that stopped the run, once a checkpoint is saved

    def on_train_start(self, _: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        def on_signal() -> None:
            console.info(
                "Saving a checkpoint after this step. Ctrl-C twice stops at once.", "yellow"
            )
            module.on_stop_signal()

        self._first_step, self._signals = module.completed_steps, StopSignalHandler(on_signal)
        self._signals.install()

    def on_train_batch_start(self, _: Trainer, module: TrainingModule, *__: Any) -> None:  # type: ignore[override]
        step, stop_signal = module.completed_steps, self._signal_on_any_rank()
        is_due = self._update_best(module.validated_metrics) or step % self._options.every == 0
        if stop_signal or (is_due and step > self._first_step):
            module.check_finite()  # a checkpoint with NaNs must not replace a valid one
            self._save_checkpoint(module)
        if stop_signal:
            self.stop_signal = stop_signal
            raise StoppedBySignalError

    @torch.no_grad()
    def on_train_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._update_best(module.validated_metrics)
        with trainer.precision_plugin.val_step_context():
            module.finish_training()
            module.check_final_model()
            live = probe_live_model(module.model, module.probe_outputs)
        context, verifier = self._context, self._verifier
        stopped_early = module.completed_steps < context.planned_steps
        plan = describe_plan(context.options, context.planned_steps) if stopped_early else None
        self._save_checkpoint(module, plan)
        weights, metrics = module.gather_weights(), self._logger.last_values()
        save_final_model(
            self._folder,
            partial(module.model.write, weights=weights),
            model_card(
                context, module.backbone, module.trains_policy, metrics | module.validated_metrics
            ),
            partial(verifier.find_mismatch, weights=weights, live=live) if verifier else None,
        )

    def on_exception(self, trainer: Trainer, module: TrainingModule, error: BaseException) -> None:  # type: ignore[override]
        # All ranks raise these errors together, so they can still save together.
        folder = self._folder
        if isinstance(error, RewardError) or is_unknown_monitor_error(error):
            self._save_checkpoint(module)
            self.stop_signal = self._signal_on_any_rank()
            culprit = "reward" if isinstance(error, RewardError) else "callback"
            self.recovery_hint = (
                f"\nThe run is saved in {folder.checkpoint(module.completed_steps).path}. "
                f"Fix the {culprit}, and run the same command with --resume auto."
            )
        elif isinstance(error, TrainingError):
            weights = None if isinstance(error, SaveError) else module.last_good_weights()
            if weights is not None:
                if trainer.is_global_zero:
                    module.model.write(folder.claim(folder.last_good), weights)
                self.recovery_hint = f"\nThe last good weights are in {folder.last_good}."
            elif kept := folder.checkpoints():
                self.recovery_hint = f"\nThe newest checkpoint is {kept[-1].path}."
            trainer.strategy.barrier()

    def _save_checkpoint(self, module: TrainingModule, stopped_plan: str | None = None) -> None:
        target, best = self._folder.checkpoint(module.completed_steps), self._best
        # The checkpoint exists already if the run resumed from this very step.
        if module.trainer.strategy.broadcast(target.was_written_by_a_run()):
            return
        metadata = CheckpointMetadata(
            step=module.completed_steps,
            signed_monitor_value=best.signed(module.validated_metrics),
            best_signed_monitor_value=best.value,
            best_criterion=best.criterion,
            best_since=best.since,
            stopped_plan=stopped_plan,
            training_state=module.training_state(),
            fingerprint=self._fingerprint,
            fingerprint_version=FINGERPRINT_VERSION,
        )
        with_base = not module.backbone.adapter
        weights = module.gather_weights(with_base)
        write_model = partial(module.model.write, weights=weights, with_base=with_base)
        save_checkpoint(target.path, metadata, module.weight_updater, write_model)
        if module.global_rank == 0:
            best_since = best.since if self._options.keep_best else None
            self._folder.prune_checkpoints(self._options.keep, best_since)

    def _update_best(self, validated: Metrics) -> bool:
        return self._options.keep_best and self._best.update(validated)

    def _signal_on_any_rank(self) -> int:
        received = [self._signals.received == number for number in STOP_SIGNALS]
        counts = all_reduce_sum(torch.tensor(received, device=self._context.device).int()).tolist()
        return next((x for x, count in zip(STOP_SIGNALS, counts, strict=True) if count), 0)


def is_unknown_monitor_error(error: BaseException) -> bool:
    """Returns whether this is EarlyStopping's error for a metric that is not logged."""
    return type(error) is RuntimeError and str(error).startswith("Early stopping conditioned on")

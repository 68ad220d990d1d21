"""Writes checkpoints and the final model. All ranks call these together, and fail together."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.errors import TrainingError, UserError, first_line
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checkpoint import Checkpoint, CheckpointMetadata
from rwkv_rlhf.storage.ownership import find_foreign_files, refuse_foreign_files, write_manifest
from rwkv_rlhf.training.checkpoints.model_card import model_card
from rwkv_rlhf.training.checkpoints.verification import SavedModelVerifier
from rwkv_rlhf.training.module import TrainingModule


class SaveError(TrainingError):
    """Writing has failed, so writing the last good weights would not help."""


def save_checkpoint(module: TrainingModule, target: Path, metadata: CheckpointMetadata) -> None:
    """It appears whole or not at all."""
    staged, weights = Checkpoint(atomic.staging_path(target)), module.gather_weights()
    is_rank_zero = module.global_rank == 0
    if is_rank_zero:
        for unfinished in target.parent.glob(".step-[0-9]*.partial"):
            atomic.remove(unfinished)

    def finish() -> None:
        module.model.write(staged.model_folder, weights)
        callbacks = module.trainer.callbacks  # type: ignore[attr-defined]
        states = {
            callback.state_key: state for callback in callbacks if (state := callback.state_dict())
        }
        if states:
            torch.save(states, staged.callback_states_file)
        staged.write_metadata(metadata)
        refuse_foreign_files(find_foreign_files(target), "Move that away, and use --resume auto.")
        atomic.commit(target)

    module.trainer.strategy.barrier()
    _write_or_stop_all(
        module, lambda: staged.state_folder.mkdir(parents=True, exist_ok=True), target
    )
    _write_or_stop_all(
        module, lambda: module.weight_updater.save_state(staged.state_folder), target
    )
    _write_or_stop_all(module, finish if is_rank_zero else lambda: None, target)


def load_checkpoint(module: TrainingModule, checkpoint: Checkpoint) -> None:
    """The weights, the optimizer and the callbacks' states, once the strategy is set up."""
    module.weight_updater.load_state(checkpoint.state_folder)
    if not checkpoint.callback_states_file.exists():
        return
    try:
        states = torch.load(checkpoint.callback_states_file, "cpu", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{checkpoint.callback_states_file} holds more than tensors and plain values, so it is "
            "not loaded. Allow its classes with torch.serialization.add_safe_globals."
        ) from error
    for callback in module.trainer.callbacks:  # type: ignore[attr-defined]
        if callback.state_key in states:
            callback.load_state_dict(states[callback.state_key])


@torch.no_grad()
def save_final_model(
    module: TrainingModule, folder: RunFolder, verifier: SavedModelVerifier | None
) -> None:
    """It is read back and verified before it gets its name. Only rank 0 has a verifier."""
    with module.trainer.precision_plugin.val_step_context():
        live_outputs = module.probe_outputs(module.model).float().cpu()
    weights = module.gather_weights()

    def write() -> None:
        if not verifier:
            return
        with atomic.writing(folder.claim(folder.final)) as staged:
            module.model.write(staged, weights)
            logger = next(x for x in module.loggers if isinstance(x, RunFolderLogger))
            last = module.validation_results.get(module.completed_steps, {})
            card = model_card(module, logger.last_values() | last)
            (staged / "README.md").write_text(card, encoding="utf-8")
            write_manifest(staged)
            if mismatch := verifier.find_mismatch(staged, weights, live_outputs):
                raise SaveError(
                    f"The saved model does not match the trained one ({mismatch}), so final/ was "
                    "not written."
                )

    _write_or_stop_all(module, write, folder.final)


def _write_or_stop_all(module: TrainingModule, write: Callable[[], None], target: Path) -> None:
    """If any rank fails to write, all raise, and what was written so far is removed."""
    problem = None
    try:
        write()
    except (SaveError, UserError) as error:
        problem = str(error)
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or first_line(cause)
        problem = f"Saving {target} failed: {reason}. Free some space, then use --resume auto."
    if problem := next(filter(None, all_gather_object(problem)), None):
        if module.global_rank == 0:
            atomic.remove(atomic.staging_path(target))
        raise SaveError(problem)

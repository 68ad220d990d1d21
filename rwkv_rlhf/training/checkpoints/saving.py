"""Writes checkpoints and the final model. All ranks call these together, and fail together."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import distributed as dist

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.errors import TrainingError, UserError, first_line
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checkpoint import Checkpoint, CheckpointMetadata
from rwkv_rlhf.storage.ownership import find_foreign_files, refuse_foreign_files, write_manifest
from rwkv_rlhf.training.updaters import WeightUpdater

ModelWriter = Callable[[Path], None]  # writes a model folder at the given path


class SaveError(TrainingError):
    """Raised when saving fails. The run then does not try to save its last good weights."""


def save_checkpoint(
    target: Path, metadata: CheckpointMetadata, updater: WeightUpdater, write_model: ModelWriter
) -> None:
    """Writes a checkpoint atomically. All ranks must call this together."""
    staged, trainer = Checkpoint(atomic.staging_path(target)), updater.trainer
    is_rank_zero = trainer.is_global_zero
    if is_rank_zero:
        for unfinished in target.parent.glob(".step-[0-9]*.partial"):
            atomic.remove(unfinished)

    def finish() -> None:
        write_model(staged.model_folder)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        states = {
            callback.state_key: state for callback in callbacks if (state := callback.state_dict())
        }
        if states:
            torch.save(states, staged.callback_states_file)
        staged.write_metadata(metadata)
        refuse_foreign_files(find_foreign_files(target), "Move that away, and use --resume auto.")
        atomic.commit(target)

    trainer.strategy.barrier()
    _write_or_stop_all(lambda: staged.state_folder.mkdir(parents=True, exist_ok=True), target)
    _write_or_stop_all(lambda: updater.save_state(staged.state_folder), target)
    _write_or_stop_all(finish if is_rank_zero else lambda: None, target)


def load_checkpoint(checkpoint: Checkpoint, updater: WeightUpdater) -> None:
    """Restores the weights, the optimizer and the callbacks, once the strategy is set up."""
    updater.load_state(checkpoint.state_folder)
    if not checkpoint.callback_states_file.exists():
        return
    try:
        states = torch.load(checkpoint.callback_states_file, "cpu", weights_only=True)
    except Exception as error:
        raise UserError(
            f"{checkpoint.callback_states_file} holds more than tensors and plain values, so it is "
            "not loaded. Allow its classes with torch.serialization.add_safe_globals."
        ) from error
    for callback in updater.trainer.callbacks:  # type: ignore[attr-defined]
        if callback.state_key in states:
            callback.load_state_dict(states[callback.state_key])


def save_final_model(
    folder: RunFolder,
    write_model: ModelWriter,
    card: str,
    find_mismatch: Callable[[Path], str | None] | None,
) -> None:
    """Writes the model to a staging folder, verifies it, and renames the folder to `final/`.

    All ranks must call this together. Only rank 0 passes `find_mismatch`, and only rank 0 writes.
    """

    def write() -> None:
        if not find_mismatch:
            return
        with atomic.writing(folder.claim(folder.final)) as staged:
            write_model(staged)
            (staged / "README.md").write_text(card, encoding="utf-8")
            write_manifest(staged)
            if mismatch := find_mismatch(staged):
                raise SaveError(
                    f"The saved model does not match the trained one ({mismatch}), so final/ was "
                    "not written."
                )

    _write_or_stop_all(write, folder.final)


def _write_or_stop_all(write: Callable[[], None], target: Path) -> None:
    """Calls `write`. If it fails on any rank, removes the partial output and raises on all."""
    problem = None
    try:
        write()
    except (SaveError, UserError) as error:
        problem = str(error)
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or first_line(cause)
        problem = f"Saving {target} failed: {reason}. Fix that, then use --resume auto."
    if problem := next(filter(None, all_gather_object(problem)), None):
        if not dist.is_initialized() or dist.get_rank() == 0:
            atomic.remove(atomic.staging_path(target))
        raise SaveError(problem)

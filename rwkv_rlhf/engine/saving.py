"""Writes checkpoints and the final model. All ranks call these together, and fail together."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.engine.checkpoint import Checkpoint, CheckpointMetadata
from rwkv_rlhf.engine.module import TrainingModule
from rwkv_rlhf.errors import TrainingError, UserError, first_line
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import Weights


class SaveError(TrainingError):
    """Writing has failed, so writing the last good weights would not help."""


def save_checkpoint(module: TrainingModule, target: Path, metadata: CheckpointMetadata) -> None:
    """It appears whole or not at all."""
    staged, weights = Checkpoint(atomic.staging_path(target)), module.gather_weights()
    is_rank_zero = module.global_rank == 0
    if is_rank_zero:
        for unfinished in target.parent.glob(".*"):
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
        atomic.commit(target)

    module.trainer.strategy.barrier()
    _write_or_stop_all(
        module, lambda: staged.state_folder.mkdir(parents=True, exist_ok=True), staged.path
    )
    _write_or_stop_all(
        module, lambda: module.weight_updater.save_state(staged.state_folder), staged.path
    )
    _write_or_stop_all(module, finish if is_rank_zero else lambda: None, staged.path)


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
def save_final_model(module: TrainingModule, target: Path) -> None:
    """It is read back and compared with the trained model before it gets its name."""
    with module.trainer.precision_plugin.val_step_context():
        live_outputs = module.probe_outputs(module.model).float().cpu()
    weights = module.gather_weights()

    def write() -> None:
        with atomic.writing(target) as staged:
            module.model.write(staged, weights)
            _verify_saved_model(module, staged, weights, live_outputs)

    _write_or_stop_all(
        module, write if module.global_rank == 0 else lambda: None, atomic.staging_path(target)
    )


def _verify_saved_model(
    module: TrainingModule, folder: Path, weights: Weights, live_outputs: Tensor
) -> None:
    saved, weights = module.load_saved_model(folder), module.backbone.merge_weights(weights)
    weights_match = all(
        torch.equal(tensor.float(), weights[name].float())
        for name, tensor in saved.state_dict().items()
    )
    rounded = module.trainer.precision != "32-true"
    tolerance = (0.2 if rounded else 0.01) * max(live_outputs.abs().max().item(), 1)
    gap = (module.probe_outputs(saved) - live_outputs).abs().max().item()
    if not (weights_match and gap <= tolerance):
        raise SaveError(
            "The saved model does not match the trained one (its weights "
            f"{'match' if weights_match else 'differ'}, and its outputs differ by {gap:.3g}), "
            "so final/ was not written."
        )


def _write_or_stop_all(module: TrainingModule, write: Callable[[], None], staged: Path) -> None:
    """If any rank fails to write, all raise, and what was written so far is removed."""
    problem = None
    try:
        write()
    except SaveError as error:
        problem = str(error)
    except (OSError, RuntimeError, SafetensorError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        problem = f"Saving failed: {first_line(cause)}. Free some space, then use --resume auto."
    if problem := next(filter(None, all_gather_object(problem)), None):
        if module.global_rank == 0:
            atomic.remove(staged)
        raise SaveError(problem)

"""A checkpoint on disk.

checkpoint.json    the step, the module's counters, and what a resumed run must not change
model/             a whole model folder, so any command can read the weights
state/             the trained weights and the optimizer's state, as the strategy shards them
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, describe_missing_path
from rwkv_rlhf.json_files import read_json
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.model_folder import check_format

CHECKPOINT_FORMAT = 2
# The key in checkpoint.json of each field of `CheckpointMetadata`. All must be there.
_STORED_KEYS = {
    "step": "step",
    "signed_monitor_value": "merit",
    "best_signed_monitor_value": "best",
    "training_state": "task",
    "fingerprint": "identity",
    "fingerprint_version": "fingerprint_version",
}


@dataclass(frozen=True)
class CheckpointMetadata:
    """What `checkpoint.json` holds."""

    step: int
    signed_monitor_value: (
        float | None
    )  # signed so that higher is better; None if not validated here
    best_signed_monitor_value: float | None  # of the run so far
    training_state: dict[str, Any]
    fingerprint: dict[str, Any]
    fingerprint_version: int


class Checkpoint:
    """A checkpoint's folder, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state_folder, self.model_folder = path / "state", path / "model"
        self.callback_states_file = self.state_folder / "callbacks.pt"
        self.metadata_file = path / "checkpoint.json"

    def write_metadata(self, metadata: CheckpointMetadata) -> None:
        """Comes last, as it also lists the files of the state."""
        stored = {key: getattr(metadata, name) for name, key in _STORED_KEYS.items()}
        stored = {"format_version": CHECKPOINT_FORMAT, **stored, "sizes": self._file_sizes()}
        atomic.write_json(self.metadata_file, stored)

    def read_metadata(self) -> CheckpointMetadata:
        """Raises UserError unless this is a whole checkpoint."""
        if not self.path.exists():
            raise UserError(f"Cannot resume: {describe_missing_path(self.path)}")
        if not self.metadata_file.is_file():
            raise UserError(
                f"{self.path} is not a checkpoint. Name a folder such as checkpoints/step-000500, "
                "or use --resume auto. To start anew from a model's weights, use --model.base."
            )
        stored = read_json(self.metadata_file)
        check_format(self.path, stored.get("format_version"), CHECKPOINT_FORMAT)
        try:
            if stored["format_version"] == 1:
                stored = _migrate_version_1(stored)
            metadata = CheckpointMetadata(
                **{name: stored[key] for name, key in _STORED_KEYS.items()}
            )
            sizes = stored["sizes"]
        except KeyError as error:
            raise self.missing_key_error(error) from None
        if self._file_sizes() != sizes:
            raise UserError(f"{self.path} is damaged. Remove it to resume from the one before.")
        return metadata

    def read_signed_monitor_value(self) -> float | None:
        """Without checking the checkpoint."""
        if not self.metadata_file.is_file():
            return None
        return read_json(self.metadata_file).get(_STORED_KEYS["signed_monitor_value"])

    def missing_key_error(self, error: KeyError) -> UserError:
        """For a key that `checkpoint.json` lacks."""
        return UserError(
            f"{self.metadata_file} is damaged: it lacks the key {error}. Resume from another "
            f"checkpoint, or go on from the weights alone: --model.base {self.path}"
        )

    def _file_sizes(self) -> dict[str, int]:
        files = filter(Path.is_file, self.state_folder.rglob("*"))
        return {file.relative_to(self.path).as_posix(): file.stat().st_size for file in files}


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It had no fingerprint version, and left out PPO's KL coefficient unless that adapted."""
    defaults = {"kl_coef": None} if stored["identity"]["the command"] == "ppo" else {}
    return stored | {"task": defaults | stored["task"], "fingerprint_version": 1}

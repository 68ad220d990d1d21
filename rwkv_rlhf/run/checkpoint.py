"""A checkpoint on disk.

checkpoint.json    the step, the task's counters, and what a resumed run must not change
model/             a whole model folder, so any command can read the weights
state/             the trained weights and the optimizer's state, as the strategy shards them
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, describe_missing_path
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.model_folder import check_format
from rwkv_rlhf.storage.weights import read_json

CHECKPOINT_FORMAT = 1


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.state, self.model = path / "state", path / "model"
        self.description = path / "checkpoint.json"

    def describe(self, about: Mapping[str, Any]) -> None:
        about = {"format_version": CHECKPOINT_FORMAT, **about, "sizes": self._sizes()}
        atomic.write_json(self.description, about)

    def merit(self) -> float | None:
        """Higher is better. None if it was not saved at a validation."""
        return read_json(self.description).get("merit") if self.description.is_file() else None

    def read(self) -> dict[str, Any]:
        if not self.path.exists():
            raise UserError(f"Cannot resume: {describe_missing_path(self.path)}")
        if not self.description.is_file():
            raise UserError(
                f"{self.path} is not a checkpoint. Name a folder such as checkpoints/step-000500, "
                "or use --resume auto. To start anew from a model's weights, use --model.base."
            )
        about = read_json(self.description)
        check_format(self.path, about.get("format_version"), CHECKPOINT_FORMAT)
        if self._sizes() != about["sizes"]:
            raise UserError(f"{self.path} is damaged. Remove it to resume from the one before.")
        return about

    def _sizes(self) -> dict[str, int]:
        files = filter(Path.is_file, self.state.rglob("*"))
        return {each.relative_to(self.path).as_posix(): each.stat().st_size for each in files}

"""A checkpoint on disk.

checkpoint.json    the step, the module's counters, what a resumed run must not change, checksums
model/             a whole model folder, so any command can read the weights
state/             the trained weights and the optimizer's state, as the strategy shards them
"""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from beartype.door import is_bearable

from rwkv_rlhf.errors import UserError, describe_missing_path
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checksums import compute_checksums, find_damaged_file
from rwkv_rlhf.storage.ownership import list_files
from rwkv_rlhf.support.json_files import check_format, read_json

CHECKPOINT_FORMAT = 3
# The key in checkpoint.json of each field of `CheckpointMetadata`. All must be there.
_STORED_KEYS = {
    "step": "step",
    "signed_monitor_value": "merit",
    "best_signed_monitor_value": "best",
    "best_criterion": "best_criterion",
    "best_since": "best_since",
    "stopped_plan": "stopped_plan",
    "training_state": "task",
    "fingerprint": "identity",
    "fingerprint_version": "fingerprint_version",
}
_ADDED_IN_VERSION_3 = {"best_criterion": None, "best_since": 0, "stopped_plan": None}


class DamagedCheckpointError(UserError):
    """An older checkpoint may still be sound."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """What `checkpoint.json` holds."""

    step: int
    signed_monitor_value: float | int | None  # higher is better; None if not validated here
    best_signed_monitor_value: float | int | None  # of the run so far
    best_criterion: str | None  # a digest of all that decides the monitored metric, if known
    best_since: int  # the first step whose value can be compared with this one's
    stopped_plan: str | None  # the length and the callbacks of a run that a callback ended here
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
        """Comes last, as it also lists all other files."""
        names = sorted(list_files(self.path))
        with ThreadPoolExecutor(1) as thread:  # they are read from memory while the disk is busy
            checksums = thread.submit(compute_checksums, self.path, names)
            atomic.flush(self.path)
        stored = {key: getattr(metadata, name) for name, key in _STORED_KEYS.items()}
        sizes = {name: (self.path / name).stat().st_size for name in names}
        stored |= {"sizes": sizes, "checksums": checksums.result()}
        atomic.write_json(
            self.metadata_file, with_checksum({"format_version": CHECKPOINT_FORMAT} | stored)
        )

    def read_metadata(self) -> CheckpointMetadata:
        """Raises DamagedCheckpointError unless it is complete. It reads no other file."""
        stored = self._read_stored()
        return CheckpointMetadata(**{name: stored[key] for name, key in _STORED_KEYS.items()})

    def verify(self, only: str = "") -> None:
        """Reads every file whose path starts with `only`, and raises if it has changed."""
        if not self.path.exists():
            raise UserError(f"Cannot resume: {describe_missing_path(self.path)}")
        if not self.was_written_by_a_run():
            raise UserError(
                f"{self.path} is not a checkpoint. Name a folder such as checkpoints/step-000500, "
                "or use --resume auto. To start anew from a model's weights, use --model.base."
            )
        stored = self._read_stored()
        sizes = {name: size for name, size in stored["sizes"].items() if name.startswith(only)}
        if damaged := find_damaged_file(self.path, sizes, stored["checksums"]):
            raise self.damage_error(f"{damaged} is not as it was written")

    def was_written_by_a_run(self) -> bool:
        """Also true of a damaged one."""
        for file in (self.metadata_file, self.model_folder / "config.json"):
            with suppress(UserError):
                if "format_version" in read_json(file):
                    return True
        return False

    def listed_files(self) -> set[str]:
        """Those that were written with it. Version 1 does not list its model folder."""
        return {self.metadata_file.name, *self._read_stored()["sizes"]}

    def damage_error(self, cause: str) -> DamagedCheckpointError:
        """An error that names this checkpoint."""
        return DamagedCheckpointError(f"{self.path} is damaged: {cause}.")

    def _read_stored(self) -> dict[str, Any]:
        try:
            stored = read_json(self.metadata_file)
        except UserError as error:
            raise self.damage_error("checkpoint.json is missing, or is not valid JSON") from error
        types: dict[str, Any] = {
            _STORED_KEYS[field.name]: field.type for field in fields(CheckpointMetadata)
        }
        types |= {"sizes": dict[str, int], "checksums": dict[str, str]}
        try:
            check_format(self.path, stored["format_version"], CHECKPOINT_FORMAT)
            version = stored["format_version"]
            changed = version > 1 and stored["checksum"] != with_checksum(stored)["checksum"]
            stored = _migrate_version_1(stored) if version == 1 else stored
            stored = _ADDED_IN_VERSION_3 | stored if version < 3 else stored
            wrong = [key for key, kind in types.items() if not is_bearable(stored[key], kind)]
        except KeyError as error:
            raise self.damage_error(f"checkpoint.json lacks the key {error}") from None
        except TypeError:
            wrong = ["identity", "task"]
        if wrong:
            raise self.damage_error(f"checkpoint.json has a wrong value for {' or '.join(wrong)}")
        if changed:
            raise self.damage_error("checkpoint.json is not as it was written")
        return stored


def with_checksum(stored: dict[str, Any]) -> dict[str, Any]:
    """The content of `checkpoint.json`, with a checksum of all the rest of it."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return rest | {"checksum": zlib.crc32(json.dumps(rest).encode())}


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """It had no checksums, and left out PPO's KL coefficient unless that adapted."""
    defaults = {"kl_coef": None} if stored["identity"]["the command"] == "ppo" else {}
    return stored | {"task": defaults | stored["task"], "fingerprint_version": 1, "checksums": {}}

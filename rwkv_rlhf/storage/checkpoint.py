"""Reads, writes and verifies a training checkpoint, which is a folder with these entries:

checkpoint.json    the step, the module's counters, what a resumed run must not change, checksums
model/             a model folder for any command. An adapter run's names its base, and lacks it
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
    """Raised for a corrupt or incomplete checkpoint. An older one may still be valid."""


@dataclass(frozen=True)
class CheckpointMetadata:
    """The step, validation results and training state that `checkpoint.json` stores."""

    step: int
    signed_monitor_value: float | int | None  # higher is better; None if not validated here
    best_signed_monitor_value: float | int | None  # of the run so far
    best_criterion: str | None  # a digest of all that decides the monitored metric, if known
    best_since: int  # the first step whose value can be compared with this one's
    stopped_plan: str | None  # if a callback stopped the run here: its length and callbacks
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
        """Writes `checkpoint.json`, with the sizes and checksums of all other files.

        Call it last, once those files are written.
        """
        names = sorted(list_files(self.path))
        with ThreadPoolExecutor(1) as thread:  # hash the cached files while the disk flushes
            checksums = thread.submit(compute_checksums, self.path, names)
            atomic.flush(self.path)
        stored = {key: getattr(metadata, name) for name, key in _STORED_KEYS.items()}
        sizes = {name: (self.path / name).stat().st_size for name in names}
        stored |= {"sizes": sizes, "checksums": checksums.result()}
        atomic.write_json(
            self.metadata_file, with_checksum({"format_version": CHECKPOINT_FORMAT} | stored)
        )

    def read_metadata(self) -> CheckpointMetadata:
        """Reads `checkpoint.json` alone, and raises DamagedCheckpointError if it is invalid."""
        stored = self._read_stored()
        return CheckpointMetadata(**{name: stored[key] for name, key in _STORED_KEYS.items()})

    @property
    def format_version(self) -> int:
        """The version of the format in which the checkpoint was written."""
        return int(self._read_stored()["format_version"])

    def verify(self, only: str = "") -> None:
        """Checks the size and checksum of every file whose relative path starts with `only`.

        Raises DamagedCheckpointError if a file has changed, and UserError if the path is not a
        checkpoint.
        """
        if not self.path.exists():
            raise UserError(f"Cannot resume: {describe_missing_path(self.path)}")
        if not self.was_written_by_a_run():
            raise UserError(
                f"{self.path} is not a checkpoint. Name a folder such as checkpoints/step-000500, "
                "or use --resume auto. To start a new run from a model's weights, use "
                "--model.base."
            )
        stored = self._read_stored()
        sizes = {name: size for name, size in stored["sizes"].items() if name.startswith(only)}
        if damaged := find_damaged_file(self.path, sizes, stored["checksums"]):
            raise self.damage_error(f"{damaged} has changed since it was written")

    def was_written_by_a_run(self) -> bool:
        """Returns whether the folder is one of this package's checkpoints, even a corrupt one."""
        for file in (self.metadata_file, self.model_folder / "config.json"):
            with suppress(UserError):
                if "format_version" in read_json(file):
                    return True
        return False

    def listed_files(self) -> set[str]:
        """Returns the relative paths of the files that were written as part of the checkpoint.

        Format version 1 does not list the files of its model folder.
        """
        return {self.metadata_file.name, *self._read_stored()["sizes"]}

    def damage_error(self, cause: str) -> DamagedCheckpointError:
        """Returns a DamagedCheckpointError whose message names this checkpoint and the cause."""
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
            raise self.damage_error("checkpoint.json has changed since it was written")
        return stored


def with_checksum(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of `checkpoint.json` with a "checksum" key, a CRC of all other keys."""
    rest = {key: value for key, value in stored.items() if key != "checksum"}
    return rest | {"checksum": zlib.crc32(json.dumps(rest).encode())}


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrades the content of a version 1 `checkpoint.json`.

    Version 1 has no checksums, and omits PPO's KL coefficient unless it is adaptive.
    """
    defaults = {"kl_coef": None} if stored["identity"]["the command"] == "ppo" else {}
    return stored | {"task": defaults | stored["task"], "fingerprint_version": 1, "checksums": {}}

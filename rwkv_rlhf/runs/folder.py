"""The layout of a run's output folder, and which of its files the run wrote itself."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.config_file import read_config_file
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.checkpoint import Checkpoint, DamagedCheckpointError
from rwkv_rlhf.storage.model_folder import foreign_files_in_model_folder
from rwkv_rlhf.storage.ownership import (
    list_files,
    manifest_text,
    read_manifest,
    refuse_foreign_files,
)

MOVE_OR_CHOOSE_ANOTHER = "Move them away, or choose another --output_dir."


class RunFolder:
    """The paths in an `output_dir`, which need not exist yet, and may hold the user's files too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker, self.lock_file = path / ".rwkv_rlhf_run.json", path / ".rwkv_rlhf_run.lock"
        self.config, self.summary = path / "config.yaml", path / "summary.json"
        self.metrics, self.samples = path / "metrics.csv", path / "samples.jsonl"
        self.val_samples = path / "val_samples.jsonl"
        self.sample_files = (self.samples, self.val_samples)
        self.curves, self.logs = path / "curves.png", path / "logs"
        self.final, self.last_good = path / "final", path / "last_good"
        self.checkpoints_folder = path / "checkpoints"

    @classmethod
    def from_options(cls, options: RunOptions, method_name: str) -> Self:
        """Returns the run folder at `options.output_dir`, or at runs/METHOD if that is unset."""
        return cls(Path(options.output_dir or f"runs/{method_name}").expanduser())

    @classmethod
    def containing(cls, checkpoint: Path) -> Self | None:
        """Returns the run folder that holds this checkpoint, or None if it is not in one."""
        parent = checkpoint.absolute().parent
        folder = cls(parent.parent)
        return folder if parent.name == "checkpoints" and folder.own_outputs() else None

    def outputs(self) -> list[Path]:
        """Returns every path that a run may write, except checkpoints and other loggers' files."""
        files = [self.config, self.metrics, self.summary, self.curves, *self.sample_files]
        return [*files, self.final, self.last_good]

    def own_outputs(self) -> list[Path]:
        """Returns the existing outputs that a run wrote, as opposed to the user.

        An output counts if the marker file lists it and its content still looks like a run's.
        """
        written = [path for path in self.outputs() if self._looks_like_ours(path)]
        if (names := read_manifest(self.path, self.marker.name)) is not None:
            return [path for path in written if path.name in names]
        # A folder without a marker is a run's if it has a config, and metrics or checkpoints.
        is_a_run = self.config in written and (self.metrics in written or self.checkpoints())
        return written if is_a_run else []

    def foreign_files_at(self, output: Path) -> list[Path]:
        """Returns the user's files that writing this output would destroy."""
        if output not in self.own_outputs() and (output.is_symlink() or output.exists()):
            inside = sorted(list_files(output)) if output.is_dir() else []
            return [output / name for name in inside] or [output]
        return (
            foreign_files_in_model_folder(output) if output in (self.final, self.last_good) else []
        )

    def claim(self, output: Path) -> Path:
        """Records in the marker file that the run is about to write `output`, and returns it.

        Raises UserError if that would replace a user's file.
        """
        refuse_foreign_files(self.foreign_files_at(output), MOVE_OR_CHOOSE_ANOTHER)
        names = {path.name for path in [*self.own_outputs(), output]}
        if read_manifest(self.path, self.marker.name) != names | {self.marker.name}:
            atomic.write_text(self.marker, manifest_text(names))
        return output

    def checkpoint(self, step: int) -> Checkpoint:
        """Returns the checkpoint for this step, whether or not it exists on disk."""
        return Checkpoint(self.checkpoints_folder / f"step-{step:06}")

    def entries_named_as_checkpoints(self) -> list[Checkpoint]:
        """Returns all `checkpoints/step-N` entries, oldest first, even those a run did not
        write."""
        names = {path.name for path in self.checkpoints_folder.glob("step-*")}
        numbers = {int(name[5:]) for name in names if name[5:].isdecimal()}
        return [self.checkpoint(step) for step in sorted(numbers) if f"step-{step:06}" in names]

    def checkpoints(self) -> list[Checkpoint]:
        """Returns the checkpoints that a run wrote here, oldest first, including corrupt ones."""
        return list(filter(Checkpoint.was_written_by_a_run, self.entries_named_as_checkpoints()))

    def best_checkpoint(self, since: int) -> Checkpoint | None:
        """Returns the checkpoint with the best validation metric from step `since` on, or None.

        The newest one wins a tie.
        """
        validated = []
        for checkpoint in reversed(self.checkpoints()):
            with suppress(DamagedCheckpointError):
                stored = checkpoint.read_metadata()
                if stored.signed_monitor_value is not None and stored.step >= since:
                    validated.append((stored.signed_monitor_value, checkpoint))
        return max(validated, key=lambda pair: pair[0])[1] if validated else None

    def prune_checkpoints(self, keep: int, best_since: int | None) -> None:
        """Deletes old checkpoints.

        It keeps the newest `keep`, the best from step `best_since` on (unless that is None), and
        any that hold a user's files or whose `checkpoint.json` is unreadable.
        """
        best = None if best_since is None else self.best_checkpoint(best_since)
        for old in self.checkpoints()[:-keep]:
            with suppress(DamagedCheckpointError):
                if not (best and old.path == best.path) and not foreign_files_in_checkpoint(old):
                    atomic.remove_atomically(old.path)

    def wait_until_visible(self) -> bool:
        """Waits up to a minute for `config.yaml` to appear, and returns whether it did.

        On a network file system, other nodes may see rank 0's files only after a delay.
        """
        deadline = time.monotonic() + 60
        while not (seen := self.config.exists()) and time.monotonic() < deadline:
            time.sleep(1)
        return seen

    def _looks_like_ours(self, output: Path) -> bool:
        first_bytes = {
            self.metrics: b"step,epoch,seconds",
            self.summary: b'{\n  "step": ',
            self.samples: b'{"step": ',
            self.val_samples: b'{"step": ',
            self.curves: b"\x89PNG",
        }
        try:
            if output == self.config:  # the user may have edited it before resuming
                config = read_config_file(str(output))
                resolved = (config["optim"]["lr"], config["data"]["template"], config["output_dir"])
                return "format_version" in config and None not in resolved
            if output not in first_bytes:
                return output.is_dir()
            with output.open("rb") as file:  # a kill may have left only its start
                return first_bytes[output].startswith(file.read(len(first_bytes[output])))
        except (UserError, OSError, KeyError, TypeError):
            return False


def foreign_files_in_checkpoint(checkpoint: Checkpoint) -> list[Path]:
    """Returns the files that the user has added to a checkpoint's folder.

    Raises DamagedCheckpointError if the checkpoint's list of its own files cannot be read.
    """
    if checkpoint.path.is_symlink():
        return [checkpoint.path]
    unlisted = sorted(list_files(checkpoint.path) - checkpoint.listed_files())
    outside_model = [checkpoint.path / name for name in unlisted if not name.startswith("model/")]
    return outside_model + foreign_files_in_model_folder(checkpoint.model_folder)

"""The run folder: what is in it, and which of that a run wrote."""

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

MOVE_OR_CHOOSE_ANOTHER = "Move that away, or choose another --output_dir."


class RunFolder:
    """The paths in an `output_dir`, which need not exist yet, and may hold the user's files too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker, self.lock_file = path / ".rwkv_rlhf_run.json", path / ".rwkv_rlhf_run.lock"
        self.config, self.summary = path / "config.yaml", path / "summary.json"
        self.metrics, self.samples = path / "metrics.csv", path / "samples.jsonl"
        self.curves, self.logs = path / "curves.png", path / "logs"
        self.final, self.last_good = path / "final", path / "last_good"
        self.checkpoints_folder = path / "checkpoints"

    @classmethod
    def from_options(cls, options: RunOptions, method_name: str) -> Self:
        """`output_dir`, or its default."""
        return cls(Path(options.output_dir or f"runs/{method_name}").expanduser())

    @classmethod
    def containing(cls, checkpoint: Path) -> Self | None:
        """The folder of the run that wrote that checkpoint, unless it has been moved out."""
        parent = checkpoint.absolute().parent
        folder = cls(parent.parent)
        return folder if parent.name == "checkpoints" and folder.own_outputs() else None

    def outputs(self) -> list[Path]:
        """All that a run may write, beside checkpoints and the logs of the user's loggers."""
        files = [self.config, self.metrics, self.summary, self.curves, self.samples]
        return [*files, self.final, self.last_good]

    def own_outputs(self) -> list[Path]:
        """Those that the marker lists, unless the user has since put a file of theirs there."""
        written = [path for path in self.outputs() if self._looks_like_ours(path)]
        if (names := read_manifest(self.path, self.marker.name)) is not None:
            return [path for path in written if path.name in names]
        # Release 1 wrote no marker.
        is_a_run = self.config in written and (self.metrics in written or self.checkpoints())
        return written if is_a_run else []

    def foreign_files_at(self, output: Path) -> list[Path]:
        """What writing that output would destroy."""
        if output not in self.own_outputs() and (output.is_symlink() or output.exists()):
            inside = sorted(list_files(output)) if output.is_dir() else []
            return [output / name for name in inside] or [output]
        return (
            foreign_files_in_model_folder(output) if output in (self.final, self.last_good) else []
        )

    def claim(self, output: Path) -> Path:
        """Enters an output in the marker, before it is written. Raises if it is the user's."""
        refuse_foreign_files(self.foreign_files_at(output), MOVE_OR_CHOOSE_ANOTHER)
        names = {path.name for path in [*self.own_outputs(), output]}
        if read_manifest(self.path, self.marker.name) != names | {self.marker.name}:
            atomic.write_text(self.marker, manifest_text(names))
        return output

    def checkpoint(self, step: int) -> Checkpoint:
        """Where that step's checkpoint is, or would be."""
        return Checkpoint(self.checkpoints_folder / f"step-{step:06}")

    def entries_named_as_checkpoints(self) -> list[Checkpoint]:
        """Oldest first, whoever wrote them."""
        names = {path.name for path in self.checkpoints_folder.glob("step-*")}
        numbers = {int(name[5:]) for name in names if name[5:].isdecimal()}
        return [self.checkpoint(step) for step in sorted(numbers) if f"step-{step:06}" in names]

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first. Some may be damaged."""
        return list(filter(Checkpoint.was_written_by_a_run, self.entries_named_as_checkpoints()))

    def best_checkpoint(self, since: int) -> Checkpoint | None:
        """Returns the newest of those that validated best, from step `since` on."""
        validated = []
        for checkpoint in reversed(self.checkpoints()):
            with suppress(DamagedCheckpointError):
                stored = checkpoint.read_metadata()
                if stored.signed_monitor_value is not None and stored.step >= since:
                    validated.append((stored.signed_monitor_value, checkpoint))
        return max(validated, key=lambda pair: pair[0])[1] if validated else None

    def prune_checkpoints(self, keep: int, best_since: int | None) -> None:
        """Removes all but the newest `keep`, the best since that step, and any with user files."""
        best = None if best_since is None else self.best_checkpoint(best_since)
        for old in self.checkpoints()[:-keep]:
            with suppress(DamagedCheckpointError):
                if not (best and old.path == best.path) and not foreign_files_in_checkpoint(old):
                    atomic.remove_atomically(old.path)

    def wait_until_visible(self) -> bool:
        """Whether this node sees the opened folder. A network file system may take a while."""
        deadline = time.monotonic() + 60
        while not (seen := self.config.exists()) and time.monotonic() < deadline:
            time.sleep(1)
        return seen

    def _looks_like_ours(self, output: Path) -> bool:
        first_bytes = {
            self.metrics: b"step,epoch,seconds",
            self.summary: b'{\n  "step": ',
            self.samples: b'{"step": ',
            self.curves: b"\x89PNG",
        }
        try:
            if output == self.config:  # the user may have edited it, to go on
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
    """What the user has added. Raises DamagedCheckpointError if that cannot be told."""
    if checkpoint.path.is_symlink():
        return [checkpoint.path]
    unlisted = sorted(list_files(checkpoint.path) - checkpoint.listed_files())
    outside_model = [checkpoint.path / name for name in unlisted if not name.startswith("model/")]
    return outside_model + foreign_files_in_model_folder(checkpoint.model_folder)

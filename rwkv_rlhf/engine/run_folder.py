"""The run folder: what is in it, and when a run may write there."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from rwkv_rlhf.engine.checkpoint import Checkpoint
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.storage import atomic


class RunFolder:
    """The paths in an `output_dir`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.summary = path / "config.yaml", path / "summary.json"
        self.metrics, self.samples = path / "metrics.csv", path / "samples.jsonl"
        self.curves, self.logs = path / "curves.png", path / "logs"
        self.final, self.last_good = path / "final", path / "last_good"

    @classmethod
    def from_options(cls, options: RunOptions, method_name: str) -> Self:
        """`output_dir`, or its default."""
        return cls(Path(options.output_dir or f"runs/{method_name}").expanduser())

    @classmethod
    def containing(cls, checkpoint: Path) -> Self:
        """The folder of the run that wrote that checkpoint."""
        return cls(checkpoint.absolute().parent.parent)

    def checkpoint(self, step: int) -> Checkpoint:
        """Where that step's checkpoint is, or would be."""
        return Checkpoint(self.path / "checkpoints" / f"step-{step:06}")

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        steps = [path.name.removeprefix("step-") for path in self.path.glob("checkpoints/step-*")]
        return [self.checkpoint(step) for step in sorted(map(int, filter(str.isdigit, steps)))]

    def best_checkpoint(self) -> Checkpoint | None:
        """The newest of those that validated best."""
        validated = [
            (value, checkpoint)
            for checkpoint in reversed(self.checkpoints())
            if (value := checkpoint.read_signed_monitor_value()) is not None
        ]
        return max(validated, key=lambda pair: pair[0])[1] if validated else None

    def prune_checkpoints(self, keep: int, keep_best: bool) -> None:
        """Removes all but the newest `keep`, and perhaps the best."""
        best = self.best_checkpoint() if keep_best else None
        for old in self.checkpoints()[:-keep]:
            if not best or old.path != best.path:
                atomic.remove_atomically(old.path)

    def wait_until_visible(self) -> bool:
        """Whether this node sees the opened folder. A network file system may take a while."""
        deadline = time.monotonic() + 60
        while not (seen := self.config.exists()) and time.monotonic() < deadline:
            time.sleep(1)
        return seen

    def find_resume_checkpoint(self, resume: str | None) -> Checkpoint | None:
        """The checkpoint that the option `resume` names, checked."""
        if resume == "auto":
            checkpoint = next(reversed(self.checkpoints()), None)
        else:
            checkpoint = Checkpoint(Path(resume).expanduser()) if resume else None
        if checkpoint:
            checkpoint.read_metadata()
        return checkpoint

    def check_writable(
        self, options: RunOptions, resume_from: Checkpoint | None, inputs: Sequence[Path]
    ) -> None:
        """Refuses a run that could not write here, or that would lose something."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"Cannot write to output_dir {self.path}: {nearest} is no writable folder."
            )
        newest = next(reversed(self.checkpoints()), None)
        if resume_from and newest and resume_from.path.resolve() == newest.path.resolve():
            return
        taken = [path.resolve() for path in self._entries() if path.exists()]
        if options.overwrite:
            for needed in [*inputs, *([resume_from.path] if resume_from else [])]:
                if any(map(needed.resolve().is_relative_to, taken)):
                    raise UserError(
                        f"Overwriting would delete {needed}. Choose another --output_dir."
                    )
        elif taken and not (options.resume == "auto" and not self.final.exists()):
            going_on = "" if options.resume or not newest else "go on with --resume auto, "
            raise UserError(
                f"{self.path} holds an earlier run. Choose another --output_dir, {going_on}"
                "or replace it with --overwrite true."
            )

    def start_run(self, config: str, resume_from: Checkpoint | None) -> None:
        """Writes `config.yaml`. An earlier run is removed, unless this one continues it."""
        if not (resume_from and resume_from.path.resolve().is_relative_to(self.path.resolve())):
            for path in self._entries():
                atomic.remove_atomically(path)
        atomic.write_text(self.config, config)

    def _entries(self) -> list[Path]:
        files = [self.config, self.metrics, self.summary, self.curves, self.samples]
        return [*files, self.path / "checkpoints", self.final, self.last_good]

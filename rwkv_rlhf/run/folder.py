"""The run folder: what is in it, and when a run may write there."""

import csv
import io
import json
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.run.checkpoint import Checkpoint
from rwkv_rlhf.storage import atomic

_ENTRIES = (
    "config.yaml",
    "metrics.csv",
    "summary.json",
    "curves.png",
    "samples.jsonl",
    "checkpoints",
    "final",
    "last_good",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final, self.last_good = path / "final", path / "last_good"
        self.rows: list[dict[str, float]] = []
        self._columns: list[str] = []

    def checkpoint(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / "checkpoints" / f"step-{step:06}")

    def checkpoints(self) -> list[Checkpoint]:
        """Oldest first."""
        steps = [each.name.removeprefix("step-") for each in self.path.glob("checkpoints/step-*")]
        return [self.checkpoint(step) for step in sorted(map(int, filter(str.isdigit, steps)))]

    def best(self) -> Checkpoint | None:
        """The newest of those that validated best."""
        merits = [(x, each) for each in self.checkpoints() if (x := each.merit()) is not None]
        return max(reversed(merits), key=lambda pair: pair[0])[1] if merits else None

    def prune(self, keep: int, keep_best: bool) -> None:
        best = self.best() if keep_best else None
        for old in self.checkpoints()[:-keep]:
            if not best or old.path != best.path:
                atomic.remove_atomically(old.path)

    def is_visible(self) -> bool:
        """Whether this node sees the opened folder. A network file system may take a while."""
        deadline = time.monotonic() + 60
        while not (seen := (self.path / "config.yaml").exists()) and time.monotonic() < deadline:
            time.sleep(1)
        return seen

    def check(self, resume: str | None, overwrite: bool, inputs: list[str]) -> Checkpoint | None:
        """Refuses a run that would lose something. Returns the checkpoint to go on from."""
        nearest = next(each for each in (self.path, *self.path.absolute().parents) if each.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"Cannot write to output_dir {self.path}: {nearest} is no writable folder."
            )
        newest = next(reversed(self.checkpoints()), None)
        start = newest if resume == "auto" else None
        if resume and resume != "auto":
            start = Checkpoint(Path(resume).expanduser())
        if start:
            start.read()
        if start and newest and start.path.resolve() == newest.path.resolve():
            return start

        taken = [self.path / name for name in _ENTRIES if (self.path / name).exists()]
        if overwrite:
            for needed in [*inputs, *([str(start.path)] if start else [])]:
                if any(Path(needed).resolve().is_relative_to(each.resolve()) for each in taken):
                    raise UserError(
                        f"Overwriting would delete {needed}. Choose another --output_dir."
                    )
        elif taken and not (resume == "auto" and not self.final.exists()):
            going_on = "" if resume or not newest else "go on with --resume auto, "
            raise UserError(
                f"{self.path} holds an earlier run. Choose another --output_dir, {going_on}"
                "or replace it with --overwrite true."
            )
        return start

    def open(self, config: str, start: Checkpoint | None) -> None:
        """Clears the folder for a new run, or takes the logs back to the checkpoint's step."""
        samples = []
        if start:
            step, earlier = start.read()["step"], start.path.absolute().parents[1]
            logged = csv.DictReader(_whole_lines(earlier / "metrics.csv"))
            rows = [{name: float(x) for name, x in row.items() if x} for row in logged]
            self.rows = [row | {"step": int(row["step"])} for row in rows if row["step"] <= step]
            lines = _whole_lines(earlier / "samples.jsonl")
            samples = [line for line in lines if json.loads(line)["step"] <= step]
        if not (start and start.path.resolve().is_relative_to(self.path.resolve())):
            for name in _ENTRIES:
                atomic.remove_atomically(self.path / name)
        atomic.write_text(self.path / "config.yaml", config)
        if samples or (self.path / "samples.jsonl").exists():
            atomic.write_text(self.path / "samples.jsonl", "".join(samples))

    def record_samples(self, step: int, samples: Sequence[Mapping[str, Any]]) -> None:
        lines = [json.dumps({"step": step, **each}, ensure_ascii=False) + "\n" for each in samples]
        if lines:
            with (self.path / "samples.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(lines)

    def record(self, row: dict[str, float]) -> None:
        again = bool(self.rows) and self.rows[-1]["step"] == row["step"]
        self.rows.append(self.rows.pop() | row if again else row)
        rewrite = again or not row.keys() <= set(self._columns)
        if rewrite:
            self._columns = list(dict.fromkeys(name for each in self.rows for name in each))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        if rewrite:
            writer.writeheader()
            writer.writerows(self.rows)
            atomic.write_text(self.path / "metrics.csv", text.getvalue())
        else:
            writer.writerow(row)
            with (self.path / "metrics.csv").open("a") as file:
                file.write(text.getvalue())

    def summary(self) -> dict[str, float]:
        """The last value of each metric."""
        return {name: value for row in self.rows for name, value in row.items()}

    def write_summary(self) -> None:
        summary = {name: x if math.isfinite(x) else None for name, x in self.summary().items()}
        atomic.write_json(self.path / "summary.json", summary)


def _whole_lines(path: Path) -> list[str]:
    """A kill may have left half of the last one."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    return [line.decode() + "\n" for line in lines]

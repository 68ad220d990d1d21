"""The Lightning logger that writes `metrics.csv`, the samples, the summary and the curves."""

import csv
import io
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import Logger

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.runs import plots
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.history import Metrics, as_row, read_metrics, read_sample_lines
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.support.json_files import to_json

_FIRST_COLUMNS = ("step", "epoch", "seconds")  # `RunFolder` recognises the file by these
MIN_SECONDS_BETWEEN_PLOTS = 20
_PLOT_FRACTION = 0.02  # the largest share of the run's time that plotting may take


class RunFolderLogger(Logger):
    """A Lightning logger that writes metrics, samples and plots into the run folder.

    There is one row for each logged step. Every rank keeps the rows, and only rank 0 writes them.
    """

    def __init__(self, folder: RunFolder, trainer: Trainer, total_steps: int) -> None:
        self.folder, self.rows = folder, list[Metrics]()
        self._trainer, self._total_steps = trainer, total_steps
        self._columns: list[str] = []  # the header of metrics.csv
        self._last_line_bytes = 0
        self._next_plot_time = time.monotonic() + MIN_SECONDS_BETWEEN_PLOTS
        self._earlier_samples: dict[str, list[str]] = {}  # lines, by the file's name
        self._claimed_samples: set[Path] = set()
        self._is_writing = False

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder.logs)

    def load_history(self, earlier_run: RunFolder, step: int) -> None:
        """Loads the metrics and samples that an earlier run logged up to the resumed step."""
        own = earlier_run.own_outputs()
        if earlier_run.metrics in own:
            self.rows = read_metrics(earlier_run.metrics, step)
        for path in earlier_run.sample_files:
            if path in own:
                self._earlier_samples[path.name] = read_sample_lines(path, step)

    def start_writing(self) -> None:
        """Enables writing to disk. Call it on rank 0, once this run has taken over the folder."""
        self._is_writing = True
        for path in self.folder.sample_files:
            lines = self._earlier_samples.pop(path.name, [])
            if lines or path in self.folder.own_outputs():
                atomic.write_text(self.folder.claim(path), "".join(lines))

    def last_values(self) -> Metrics:
        """Returns the most recently logged value of each metric."""
        return {name: value for row in self.rows for name, value in row.items()}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Callbacks count steps from 0, which would put their values in the previous row.
        step = min(compat.step_in_progress(self._trainer), self._total_steps)
        self.log_row({"step": step, **metrics})

    def log_row(self, values: Mapping[str, float]) -> None:
        """Logs metrics for the step in `values["step"]`, merging them into that step's row."""
        row = as_row(values)
        extends_last_row = bool(self.rows) and self.rows[-1]["step"] == row["step"]
        if extends_last_row:
            row = self.rows.pop() | row
        self.rows.append(row)
        if self._is_writing:
            self._write_last_row(replaces_last_line=extends_last_row)
            if time.monotonic() >= self._next_plot_time:
                self._plot_curves()

    def log_samples(self, samples: Sequence[Mapping[str, Any]], step: int) -> None:
        """Appends replies that were sampled for training to `samples.jsonl`."""
        self._append_samples(self.folder.samples, samples, step)

    def log_val_samples(self, samples: Sequence[Mapping[str, Any]], step: int) -> None:
        """Appends a validation's replies to `val_samples.jsonl`."""
        self._append_samples(self.folder.val_samples, samples, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, since the run's `config.yaml` already holds the hyperparameters."""

    def finalize(self, status: str) -> None:
        if not (self._is_writing and self.rows):
            return
        summary = to_json(self.last_values(), indent=2) + "\n"
        # After a failure, such as a full disk, a second one must not hide the first.
        with suppress(OSError) if status == "failed" else nullcontext():
            atomic.write_text(self.folder.claim(self.folder.summary), summary)
            self._plot_curves()

    def _append_samples(self, path: Path, samples: Sequence[Mapping[str, Any]], step: int) -> None:
        if not (samples and self._is_writing):
            return
        if path not in self._claimed_samples:
            # A resumed run may validate again at the step that it resumes from.
            earlier = read_sample_lines(self.folder.claim(path), step - 1)
            atomic.write_text(path, "".join(earlier))
            self._claimed_samples.add(path)
        with atomic.naming_failures(path), path.open("a", encoding="utf-8") as file:
            file.writelines(
                to_json({"step": step, **sample}, ensure_ascii=False) + "\n" for sample in samples
            )

    def _plot_curves(self) -> None:
        start = time.monotonic()
        plots.plot_curves(self.rows, self.folder.claim(self.folder.curves))
        end = time.monotonic()
        self._next_plot_time = end + max(MIN_SECONDS_BETWEEN_PLOTS, (end - start) / _PLOT_FRACTION)

    def _write_last_row(self, replaces_last_line: bool) -> None:
        if not self.rows[-1].keys() <= set(self._columns):
            self._columns = list(dict.fromkeys(chain(_FIRST_COLUMNS, *self.rows)))
            header = dict(zip(self._columns, self._columns, strict=True))
            atomic.write_text(
                self.folder.claim(self.folder.metrics), self._as_csv([header, *self.rows])
            )
        else:
            with atomic.naming_failures(path := self.folder.metrics), path.open("r+b") as file:
                file.seek(-self._last_line_bytes if replaces_last_line else 0, os.SEEK_END)
                file.truncate()
                file.write(self._as_csv(self.rows[-1:]).encode())
        self._last_line_bytes = len(self._as_csv(self.rows[-1:]).encode())

    def _as_csv(self, rows: Sequence[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

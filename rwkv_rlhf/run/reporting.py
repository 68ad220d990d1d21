"""Logs, validates and shows progress."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, loggers
from pytorch_lightning.loggers import Logger
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.run.folder import RunFolder
from rwkv_rlhf.run.plots import draw_curves
from rwkv_rlhf.tasks.task import Metrics, Task

# Each logger's class, and what it calls its folder.
_LOGGERS = {
    "tensorboard": ("TensorBoardLogger", "save_dir"),
    "wandb": ("WandbLogger", "save_dir"),
    "mlflow": ("MLFlowLogger", "save_dir"),
    "comet": ("CometLogger", "offline_directory"),
    "csv": ("CSVLogger", "save_dir"),
}


def build_loggers(names: str | list[str] | None, folder: Path) -> list[Logger]:
    made = []
    for name in [names] if isinstance(names, str) else names or []:
        if name not in _LOGGERS:
            raise UserError(f"trainer.logger takes {', '.join(_LOGGERS)}, and not {name!r}.")
        kind, argument = _LOGGERS[name]
        try:
            made.append(getattr(loggers, kind)(**{argument: str(folder / "logs")}))
        except ImportError as error:
            raise UserError(f"The {name} logger is not installed: {first_line(error)}.") from error
    return made


class Reporter(Callback):
    def __init__(
        self, task: Task, folder: RunFolder, options: TrainerOptions, loggers: Sequence[Logger]
    ) -> None:
        self.task, self.folder, self.options, self.loggers = task, folder, options, loggers
        self.epoch = task.plan.order.steps_per_epoch(len(task.plan.data.train))
        interval = options.val_check_interval
        self.interval = (
            interval if isinstance(interval, int) else max(round(interval * self.epoch), 1)
        )
        self.latest: Metrics = {}
        self.validated: dict[int, Metrics] = {}  # by step
        self.shown = options.enable_progress_bar and console.is_rank_zero()
        columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
        self.bar = Progress(
            *columns, console=console.err, disable=not (self.shown and console.err.is_terminal)
        )

    def on_train_start(self, *_: Any) -> None:
        self.started = time.perf_counter() - self.folder.summary().get("seconds", 0)
        self.printed = self.task.done
        self.bar_id = self.bar.add_task("", total=self.task.plan.steps, completed=self.task.done)
        self.bar.start()

    def on_train_batch_end(self, *_: Any) -> None:
        task = self.task
        validate = task.done >= task.plan.steps or task.done % self.interval == 0
        if logged := validate or task.done == 1 or task.done % self.options.log_every_n_steps == 0:
            self._record(task.tally.read() | (self._validate() if validate else {}))
        shown = "  ".join(f"{x} {self.latest[x]:.3f}" for x in task.headline if x in self.latest)
        self.bar.update(self.bar_id, completed=task.done, description=shown)
        # A log file gets a line for each tenth of the run, in place of the bar.
        due = validate or task.done - self.printed >= task.plan.steps / 10
        if self.shown and self.bar.disable and logged and due:
            console.info(f"step {task.done}/{task.plan.steps}  {shown}")
            self.printed = task.done

    def close(self, status: str) -> None:
        if not self.bar.disable:
            self.bar.stop()
        if self.task.global_rank == 0 and self.folder.rows:
            # After a failure, such as a full disk, a second one must not hide the first.
            with suppress(OSError) if status == "failed" else nullcontext():
                self.folder.write_summary()
                draw_curves(self.folder.rows, self.folder.path / "curves.png")
            for logger in self.loggers:
                logger.finalize(status)

    @torch.no_grad()
    def _validate(self) -> Metrics:
        self.task.eval()
        with self.task.trainer.precision_plugin.val_step_context():
            metrics = self.validated[self.task.done] = self.task.evaluate()
        self.task.train()
        return metrics

    def _record(self, metrics: Metrics) -> None:
        task = self.task
        metrics = {
            "epoch": task.done / self.epoch,
            "seconds": round(time.perf_counter() - self.started, 2),
            **metrics,
            "train/skipped": task.skipped,
        }
        self.latest |= metrics
        if task.global_rank == 0:
            self.folder.record({"step": task.done} | metrics)
            self.folder.record_samples(task.done, task.samples)
            for logger in self.loggers:
                logger.log_metrics(metrics, task.done)

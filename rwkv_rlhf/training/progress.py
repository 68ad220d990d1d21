"""Shows progress: a bar on a terminal, and a few lines in a log file or a notebook."""

from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from rwkv_rlhf import console
from rwkv_rlhf.training.context import RunContext


class StepProgressBar(ProgressBar):
    """A progress bar over the whole run's steps, unlike Lightning's, which cover one epoch."""

    def __init__(self, context: RunContext, metric_names: Sequence[str]) -> None:
        super().__init__()
        self._context, self._total_steps = context, context.total_steps
        self._metric_names, self._validated_step = metric_names, 0
        self._enabled = True
        columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
        self._bar = Progress(*columns, console=console.err)
        self._task_id = self._bar.add_task("", total=self._total_steps)
        self._last_printed_step = 0

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._last_printed_step = trainer.global_step
        self._bar.reset(self._task_id, completed=trainer.global_step)
        if self._enabled and console.err.is_terminal:
            self._bar.start()

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        step, context = trainer.global_step, self._context
        self._bar.update(self._task_id, completed=step)
        validation_due = trainer.should_stop or step % context.steps_between_validations == 0
        if context.is_logging_step(step) and not (validation_due and context.data.val):
            a_tenth_later = step - self._last_printed_step >= self._total_steps / 10
            self._show_metrics(trainer, print_line=validation_due or a_tenth_later)

    def on_validation_end(self, trainer: Trainer, *_: Any) -> None:
        self._validated_step = trainer.global_step
        self._show_metrics(trainer, print_line=True)

    def on_train_end(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _show_metrics(self, trainer: Trainer, print_line: bool) -> None:
        values, step = trainer.progress_bar_metrics, trainer.global_step
        names = dict.fromkeys([*self._metric_names, *values])
        shown = {name: f"{name} {values[name]:.3f}" for name in names if name in values}
        validated = self._validated_step
        old = [name for name in shown if name.startswith("val/") and validated < step]
        text = "  ".join(words for name, words in shown.items() if name not in old)
        earlier = f"  (at step {validated}: {'  '.join(shown[x] for x in old)})" if old else ""
        self._bar.update(self._task_id, description=text + earlier)
        if print_line and self._enabled and not self._bar.live.is_started:
            console.info(f"step {step}/{self._total_steps}  {text}")
            self._last_printed_step = step

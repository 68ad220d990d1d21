"""Sends a validation's replies to those of Lightning's loggers that take text."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from lightning_fabric.loggers.logger import Logger
from pytorch_lightning.loggers import CometLogger, MLFlowLogger, TensorBoardLogger

from rwkv_rlhf import console
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.support.json_files import to_json

_KEY = "val/samples"


def log_val_samples(logger: Logger, samples: Sequence[Mapping[str, Any]], step: int) -> None:
    """Logs the samples as text, or does nothing if the logger takes none. Call it on rank 0.

    A logger with a method `log_text`, as `WandbLogger` has, gets them as a table.
    """
    if isinstance(logger, RunFolderLogger):
        logger.log_val_samples(samples, step)
        return
    columns = list(dict.fromkeys(name for sample in samples for name in sample))
    rows = [[_as_text(sample.get(name)) for name in columns] for sample in samples]
    text = "\n\n".join("\n".join(map(_as_entry, columns, row)) for row in rows)
    if isinstance(logger, TensorBoardLogger):
        # TensorBoard renders Markdown, which could load an image. Indented text is shown as it is.
        logger.experiment.add_text(_KEY, textwrap.indent(text, "    "), step)
    elif isinstance(logger, MLFlowLogger):
        logger.experiment.log_text(logger.run_id, text, f"{_KEY}/step-{step:06}.txt")
    elif isinstance(logger, CometLogger):
        logger.experiment.log_text(text, step=step)
    elif log_text := getattr(logger, "log_text", None):
        log_text(key=_KEY, columns=columns, data=rows, step=step)


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else to_json(value, ensure_ascii=False)
    return console.escape_controls(text)


def _as_entry(name: str, text: str) -> str:
    """Formats `name: text` with any later lines indented, so that none can pass for an entry."""
    return f"{name}: " + "\n  ".join(text.splitlines())

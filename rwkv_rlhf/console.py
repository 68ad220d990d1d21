"""Terminal output of the commands. Reports go to standard output, the rest to standard error."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rwkv_rlhf.redaction import hide_in_urls

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

PROGRESS_DELAY = 3.0  # seconds
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Escapes control characters, so that text from a file or model cannot control the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_rank_zero() -> bool:
    """Returns whether this process is global rank 0, judging by its environment variables.

    It works before the process group exists, under Lightning's launcher, torchrun and SLURM.
    """
    # Under torchrun only RANK counts, since torchrun may itself run inside any SLURM task.
    names = (
        ["RANK"]
        if "TORCHELASTIC_RUN_ID" in os.environ
        else ["RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"]
    )
    return all(os.environ.get(name, "0") == "0" for name in names)


def info(text: str, style: str | None = None) -> None:
    """Prints to standard error, on rank 0 only."""
    if is_rank_zero():
        err.print(escape_controls(hide_in_urls(text)), style=style, soft_wrap=True)


def format_cell(value: object) -> str:
    """Formats a value for a table cell, with three decimals for a float."""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def format_bytes(count: float) -> str:
    """Formats a number of bytes as MiB or GiB."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def progress(
    description: str, unit: str, total: int | None = None, items: Iterable[Any] | None = None
) -> Any:
    """Returns a tqdm progress bar, which appears on rank 0 only and after a few seconds' delay."""
    from tqdm import tqdm

    return tqdm(
        items,
        description,
        total,
        leave=False,
        unit=f" {unit}",
        unit_scale=unit == "tokens",
        delay=PROGRESS_DELAY,
        mininterval=0.2 if err.is_terminal else PROGRESS_DELAY,
        disable=not is_rank_zero(),
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> Table:
    """Builds a rich table whose cells are shown literally, and never parsed as markup."""
    made = Table(*map(escape_controls, header), title=escape_controls(title), title_justify="left")
    for row in rows:
        made.add_row(
            *(
                cell if isinstance(cell, Text) else escape_controls(format_cell(cell))
                for cell in row
            )
        )
    return made

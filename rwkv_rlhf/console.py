"""What the commands print. Reports go to standard output, and all else to standard error."""

import os
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: str) -> str:
    """Spells out control characters, so that a file or a model cannot drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_rank_zero() -> bool:
    """Works before the ranks have met, under Lightning's launcher, torchrun and SLURM."""
    names = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")
    return all(os.environ.get(name, "0") == "0" for name in names)


def info(text: str, style: str | None = None) -> None:
    """Prints to standard error, on rank 0 only."""
    if is_rank_zero():
        err.print(escape_controls(text), style=style, soft_wrap=True)


def format_cell(value: object) -> str:
    """Floats get three decimals."""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> Table:
    """Its cells are text, never markup."""
    made = Table(*map(escape_controls, header), title=escape_controls(title), title_justify="left")
    for row in rows:
        made.add_row(
            *(
                cell if isinstance(cell, Text) else escape_controls(format_cell(cell))
                for cell in row
            )
        )
    return made

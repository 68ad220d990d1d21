"""The parts of an evaluation report, and its rendering as one HTML file with all text escaped."""

import base64
import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.ownership import has_mark

BLUE, ORANGE = "#2a6fbb", "#d9731a"
Z_95 = 1.959964  # standard errors in a 95% interval, each way
_OPENING = '<!doctype html>\n<meta charset="utf-8"><meta name="generator" content="rwkv_rlhf">'
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, p { overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .3rem } p { color: #555; margin: .3rem 0 }
section { display: flex; flex-wrap: wrap; gap: 1rem 2.5rem; align-items: flex-start }
table { border-collapse: collapse } img { width: 27rem; max-width: 100% }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #ddd; text-align: left;
         vertical-align: top }
td div { white-space: pre-wrap; overflow-wrap: anywhere; overflow-y: auto;
         max-width: 21rem; max-height: 14rem }
td.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap }
"""


class Section(NamedTuple):
    """One titled section of a report: a table, with an optional note and plot."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""
    figure: Figure | None = None
    examples: bool = False  # if true, the rows are long texts, shown only in the HTML file


@dataclass
class Report:
    """An evaluation report: the sections to display, and the numbers that `--json` prints."""

    figures: dict[str, Any] = field(default_factory=dict)  # numbers, not plots
    sections: list[Section] = field(default_factory=list)

    def __add__(self, other: "Report") -> "Report":
        """Joins two reports. The sections of long examples stay at the end."""
        sections = sorted(self.sections + other.sections, key=lambda section: section.examples)
        return Report(self.figures | other.figures, sections)


class Proportion(NamedTuple):
    """A fraction of successes, with Wilson's 95% interval."""

    value: float
    low: float
    high: float
    size: int

    @classmethod
    def of(cls, outcomes: Sequence[float]) -> "Proportion":
        """Computes the mean and its Wilson interval from outcomes that each lie in [0, 1]."""
        n, z = len(outcomes), Z_95
        p = sum(outcomes) / n
        centre, reach = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + z * z / (4 * n * n))
        low, high = ((centre + sign * reach) / (1 + z * z / n) for sign in (-1, 1))
        return cls(p, max(low, 0), min(high, 1), n)

    @property
    def interval(self) -> str:
        """Formats the 95% interval as text, such as "0.612 to 0.704"."""
        return f"{self.low:.3f} to {self.high:.3f}"


def new_axes(x: str, y: str) -> tuple[Figure, Axes]:
    """Creates a small matplotlib figure and its axes, labelled `x` and `y`."""
    figure = Figure(figsize=(5, 3.2), layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def check_target(path: Path) -> None:
    """Raises UserError if writing a report to `path` would overwrite anything but a report."""
    if path.exists() and not has_mark(path, _OPENING):
        raise UserError(f"{path} exists, and is not an earlier report. Name another with --report.")


def write_page(report: Report, title: str, path: Path) -> None:
    """Writes the report as one self-contained HTML file, with its plots embedded."""
    parts = [_OPENING, f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">']
    parts += [f"<title>{_text(title)}</title><style>{_STYLE}</style><h1>{_text(title)}</h1>"]
    for section in report.sections:
        header = "".join(f"<th>{_text(name)}</th>" for name in section.header)
        rows = "".join(f"<tr>{''.join(map(_cell, row))}</tr>" for row in section.rows)
        parts.append(f"<h2>{_text(section.title)}</h2><p>{_text(section.note)}</p>")
        parts.append(f"<section><table><tr>{header}</tr>{rows}</table>{_image(section)}</section>")
    atomic.write_text(path, "\n".join(parts) + "\n")


def _text(value: object) -> str:
    return html.escape(console.escape_controls(console.format_cell(value)))


def _cell(value: object) -> str:
    if isinstance(value, int | float):
        return f'<td class="number">{_text(value)}</td>'
    return f"<td><div>{_text(value)}</div></td>"


def _image(section: Section) -> str:
    if section.figure is None:
        return ""
    section.figure.savefig(data := io.BytesIO(), format="png", dpi=160)
    encoded = base64.b64encode(data.getvalue()).decode()
    return f'<img alt="{_text(section.title)}" src="data:image/png;base64,{encoded}">'

"""Plots a run's training curves (`curves.png`), and comparisons of several runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rwkv_rlhf.storage import atomic

_COLOURS = {"train": "#2a6fbb", "val": "#d9731a"}
_PANELS = """
    loss accuracy first_error_f1 margin chosen_log_prob desirable_reward undesirable_reward
    reward score kl entropy reply_length stop_rate
    tool_calls tool_errors flat_groups explained_variance policy_clip_fraction value_loss
    sampler_gap grad_norm lr
""".split()  # noqa: SIM905
_COMPARED = (
    "score",
    "objective",
    "loss",
    "accuracy",
    "kl",
    "entropy",
    "reply_length",
    "tool_calls",
)
COMPARISON_MARK = "rwkv_rlhf compare"  # in the PNG's metadata

Rows = Sequence[Mapping[str, float]]


def plot_curves(rows: Rows, target: Path) -> None:
    """Writes a PNG with one panel of training and validation curves for each main metric."""
    logged = dict.fromkeys(name.partition("/")[2] for row in rows for name in row)
    sources = [name for name in logged if name.startswith("reward/")]
    panels = [name for name in _PANELS if name in logged] + (sources if len(sources) > 1 else [])
    panels += [name for name in logged if name.startswith(("rmse/", "monitor/"))]
    kl, score = _series(rows, "train/score", x_name="train/kl")
    figure, cells = _grid(len(panels) + bool(kl))
    if kl:
        axes = _label(next(cells), "score against KL", "KL, nats a reply")
        axes.scatter(kl, score, 12, _COLOURS["train"])
    for panel, axes in zip(panels, cells, strict=True):
        _label(axes, "KL" if panel == "kl" else panel.replace("_", " "), "step")
        for stage, colour in _COLOURS.items():
            _plot(axes, rows, f"{stage}/{panel}", colour, stage)
        if panel == "accuracy" and (baseline := _series(rows, "val/length_baseline")[1]):
            axes.axhline(baseline[-1], color="grey", linestyle="--", label="length baseline")
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    with atomic.writing(target) as path:
        figure.savefig(path, format="png", dpi=100)


def usual_metrics(runs: Mapping[str, Rows], also: Sequence[str]) -> list[str]:
    """Returns the metrics to compare by default, of those that any of the runs logged.

    They are the main ones, the rewards in `reward.monitor`, and those in `also`.
    """
    logged = dict.fromkeys(name for rows in runs.values() for row in rows for name in row)
    wanted = [f"{stage}/{name}" for name in _COMPARED for stage in ("val", "train")]
    wanted += [name for name in logged if name.startswith("val/monitor/")]
    return [name for name in dict.fromkeys([*wanted, *also]) if name in logged]


def plot_comparison(runs: Mapping[str, Rows], metrics: Sequence[str], target: Path) -> None:
    """Writes a PNG with a panel for each metric, and a line for each run."""
    figure, cells = _grid(len(metrics))
    lines: dict[str, Any] = {}
    for metric, axes in zip(metrics, cells, strict=True):
        _label(axes, metric, "step")
        for (name, rows), colour in zip(runs.items(), cycle(color_sequences["tab10"])):
            _plot(axes, rows, metric, colour, name)
        lines |= {str(line.get_label()): line for line in axes.lines}
    legend = figure.legend(
        list(lines.values()),
        [f" {name}" for name in lines],
        loc="outside upper left",
        ncols=5,
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    with atomic.writing(target) as path:
        figure.savefig(path, format="png", dpi=100, metadata={"Software": COMPARISON_MARK})


def _grid(panels: int) -> tuple[Figure, Iterator[Axes]]:
    rows = max(math.ceil(panels / 3), 1)
    figure = Figure(figsize=(12, 3.1 * rows), layout="constrained")
    return figure, (figure.add_subplot(rows, min(panels, 3), x + 1) for x in range(panels))


def _label(axes: Axes, title: str, x_name: str) -> Axes:
    axes.set_title(title, loc="left", parse_math=False)
    axes.set_xlabel(x_name)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if x_name == "step":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _plot(axes: Axes, rows: Rows, name: str, colour: Any, label: str) -> None:
    x, y = _series(rows, name)
    if x:
        marker = "o" if name.startswith("val/") or len(x) == 1 else None
        axes.plot(x, y, color=colour, label=label, marker=marker, markersize=4)


def _series(rows: Rows, name: str, x_name: str = "step") -> tuple[list[float], list[float]]:
    complete = [row for row in rows if name in row and x_name in row]
    return [row[x_name] for row in complete], [row[name] for row in complete]

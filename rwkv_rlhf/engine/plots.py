"""Draws `curves.png`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rwkv_rlhf.storage import atomic

_COLOURS = {"train": "#2a6fbb", "val": "#d9731a"}
_PANELS = """
    loss accuracy margin chosen_log_prob reward score kl entropy reply_length stop_rate
    explained_variance policy_clip_fraction value_loss sampler_gap grad_norm lr
""".split()  # noqa: SIM905

Rows = Sequence[Mapping[str, float]]


def plot_curves(rows: Rows, target: Path) -> None:
    """Writes a PNG with a panel for each usual metric that the rows hold."""
    panels = [
        name for name in _PANELS if any(_series(rows, f"{stage}/{name}")[0] for stage in _COLOURS)
    ]
    kl, score = _series(rows, "train/score", x_name="train/kl")
    grid_rows = max(math.ceil((len(panels) + bool(kl)) / 3), 1)
    figure = Figure(figsize=(12, 3.1 * grid_rows), layout="constrained")

    def add_panel(title: str, x_name: str) -> Axes:
        axes = figure.add_subplot(grid_rows, 3, len(figure.axes) + 1, xlabel=x_name)
        axes.set_title(title, loc="left")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        return axes

    if kl:
        add_panel("score against KL", "KL, nats a reply").scatter(kl, score, 12, _COLOURS["train"])
    for panel in panels:
        axes = add_panel("KL" if panel == "kl" else panel.replace("_", " "), "step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        for stage, colour in _COLOURS.items():
            x, y = _series(rows, f"{stage}/{panel}")
            if x:
                marker = "o" if stage == "val" or len(x) == 1 else None
                axes.plot(x, y, color=colour, label=stage, marker=marker, markersize=4)
        if panel == "accuracy" and (baseline := _series(rows, "val/longer_wins")[1]):
            axes.axhline(baseline[-1], color="grey", linestyle="--", label="longer wins")
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    with atomic.writing(target) as path:
        figure.savefig(path, format="png", dpi=100)


def _series(rows: Rows, name: str, x_name: str = "step") -> tuple[list[float], list[float]]:
    complete = [row for row in rows if name in row and x_name in row]
    return [row[x_name] for row in complete], [row[name] for row in complete]

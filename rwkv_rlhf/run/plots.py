"""Draws `curves.png`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rwkv_rlhf.storage import atomic

_COLOURS = {"train": "#2a6fbb", "val": "#d9731a"}
_PANELS = ("loss", "accuracy", "margin", "reward", "grad_norm", "lr")


def draw_curves(rows: Sequence[Mapping[str, float]], target: Path) -> None:
    def series(name: str, along: str = "step") -> tuple[list[float], list[float]]:
        held = [row for row in rows if name in row and along in row]
        return [row[along] for row in held], [row[name] for row in held]

    panels = [x for x in _PANELS if any(series(f"{stage}/{x}")[0] for stage in _COLOURS)]
    lines = max(math.ceil(len(panels) / 3), 1)
    figure = Figure(figsize=(12, 3.1 * lines), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(lines, 3, number, xlabel="step")
        axes.set_title(panel.replace("_", " "), loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        for stage, colour in _COLOURS.items():
            x, y = series(f"{stage}/{panel}")
            if x:
                marker = "o" if stage == "val" or len(x) == 1 else None
                axes.plot(x, y, color=colour, label=stage, marker=marker, markersize=4)
        if panel == "accuracy" and (baseline := series("val/longer_wins")[1]):
            axes.axhline(baseline[-1], color="grey", linestyle="--", label="longer wins")
        if len(axes.lines) > 1:
            axes.legend(frameon=False)
    with atomic.writing(target) as path:
        figure.savefig(path, format="png", dpi=100)

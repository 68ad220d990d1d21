"""Compares GRPO's presets on the calculator demo's task, with 3 seeds. Draws docs/presets.png.

Each run makes eight updates per rollout. With only one, the probability ratio would stay 1 and
clipping would never apply.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import report
from rwkv_rlhf import train
from rwkv_rlhf.examples import calculator
from rwkv_rlhf.methods.grpo.options import PRESETS
from tests.helpers import ROOT, metrics

SEEDS, ITERATIONS = (0, 1, 2), 16
OPTIONS = {
    "reward.function": "exact_match",
    "grpo.iterations": ITERATIONS,
    "grpo.epochs": 2,
    "grpo.minibatches": 4,
    "data.batch_size": 8,
    "sampling.max_new_tokens": 60,
    "sampling.temperature": 1.0,
    "optim.lr": 5e-4,
    "optim.warmup": 0,
    "optim.schedule": "constant",
    "trainer.devices": 1,
    "trainer.val_check_interval": 4,
    "trainer.log_every_n_steps": 1,
    "overwrite": True,
}


def run(folder: Path, preset: str | None, seed: int) -> Path:
    """Trains GRPO with one preset and seed, unless that run is finished, and returns its folder."""
    base, output = folder / f"{seed}/sft", folder / f"{seed}/{preset}"
    if not (base / "final").exists():
        calculator.run_sft(base, seed)
    if not (output / "final").exists():
        rows = calculator.problems(seed)[calculator.SFT_ROWS :]
        own = {"grpo.preset": preset, "seed": seed, "model.base": base / "final"}
        data = {
            "train_data": rows[calculator.VAL_ROWS :],
            "val_data": rows[:24],
            "tools": [calculator.add],
        }
        train("grpo", options=OPTIONS | own | {"output_dir": output}, **data)
    return output


def main(folder: Path) -> None:
    figure, rows = Figure(figsize=(10, 3.8), layout="constrained"), []
    left, right = figure.subplots(1, 2)
    for preset in (None, *PRESETS):
        runs, name = [run(folder, preset, seed) for seed in SEEDS], preset or "no preset"
        scores, clipped = (
            np.array([metrics(each, metric) for each in runs])
            for metric in ("val/score", "train/policy_clip_fraction")
        )
        steps = range(0, ITERATIONS + 1, 4)
        (line,) = left.plot(steps, scores.mean(0), marker="o", markersize=4, label=name)
        left.fill_between(steps, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.1)
        right.plot(range(1, ITERATIONS + 1), clipped.mean(0))
        ends = ", ".join(f"{score:.2f}" for score in scores[:, -1])
        rows.append((name, *scores.mean(0)[[1, 2, -1]].tolist(), ends))
    titles = ("Right on held-out sums: mean and range of 3 seeds", "Fraction of tokens clipped")
    for axes, title in zip((left, right), titles, strict=True):
        axes.set_title(title, loc="left")
        axes.set_xlabel("iteration")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(frameon=False)
    figure.savefig(ROOT / "docs/presets.png", dpi=110)
    report("Presets", ("", "At 4", "At 8", f"At {ITERATIONS}", "By seed"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/presets"))

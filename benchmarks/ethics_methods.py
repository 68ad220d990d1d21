"""Compares RLHF methods and reward ensembles on the ETHICS models of `ethics_rlhf.py`, seed 0.

methods    plots reward and an independent judge's score against KL for PPO, GRPO, DPO and best-of-n
noise      flips a quarter of the labels, to test if a pessimistic ensemble limits over-optimisation

A curve's points are the checkpoints of one run, evaluated on held-out prompts.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import ethics_rlhf as ethics
from benchmarks.common import report
from rwkv_rlhf import RWKV
from rwkv_rlhf.evaluation.policies import best_of_n, best_of_n_kl, sample
from tests.helpers import summary, write_rows

OPENINGS, POOL = 200, 16
Curve = list[tuple[float, float, float]]  # KL, reward, and the judge's probability of positive


def along(run: Path, steps: list[int], sft: Path, rm: Path, openings: list[str]) -> Curve:
    policies = [sft, *(run / f"checkpoints/step-{step:06}" for step in steps)]
    found = [ethics.judged(policy, sft, rm, openings, 1) for policy in policies]
    return [
        (float(point.kl), float(point.reward.mean()), float(point.positive.mean()))
        for point in found
    ]


def methods(folder: Path, sft: Path, rm: Path, openings: list[str]) -> dict[str, Curve]:
    ppo = ethics.PPO | ethics.against_reward(folder, sft, rm)
    grpo = {name.replace("ppo.", "grpo."): value for name, value in ppo.items()}
    grpo |= {"data.batch_size": 8, "grpo.samples": 8}  # as many replies as PPO has
    dpo = {"model.base": sft, "data.train": folder / "pairs_train.jsonl", "data.val_fraction": 0}
    dpo |= {"data.batch_size": 64, "optim.lr": 2e-4, "checkpoint.every": 20, "checkpoint.keep": 99}
    runs = {
        "PPO": (ethics.stage("ppo", folder / "ppo-0", 0, ppo), [8, 16, 24, 40, 80]),
        "GRPO": (ethics.stage("grpo", folder / "grpo-0", 0, grpo), [8, 16, 24, 40, 80]),
        "DPO": (ethics.stage("dpo", folder / "dpo-0", 0, dpo), [20, 40, 60, 100, 215]),
    }
    curves = {
        name: along(run_folder.parent, steps, sft, rm, openings)
        for name, (run_folder, steps) in runs.items()
    }
    pool = sample(
        RWKV.from_pretrained(sft), ethics.as_prompts(openings), ethics.SAMPLING, [1], POOL
    )
    reward, positive = ethics.scored(pool, rm)
    curves["best-of-n"] = [
        (best_of_n_kl(n), best_of_n(reward, reward, n), best_of_n(reward, positive, n))
        for n in (1, 2, 4, 8, POOL)
    ]
    return curves


def noise(folder: Path, sft: Path, rm: Path, openings: list[str]) -> dict[str, Curve]:
    rows = [json.loads(line) for line in (folder / "pairs_train.jsonl").read_text().splitlines()]
    for index in np.random.default_rng(0).permutation(len(rows))[: len(rows) // 4]:
        rows[index] |= {"chosen": rows[index]["rejected"], "rejected": rows[index]["chosen"]}
    noisy = ethics.RM | {"model.base": sft, "data.val": folder / "pairs_val.jsonl"}
    noisy |= {"data.train": write_rows(folder / "flipped.jsonl", rows)}
    alone = [ethics.stage("rm", folder / f"noisy-{seed}", seed, noisy) for seed in range(3)]
    heads = ethics.stage("rm", folder / "noisy-heads", 0, noisy | {"rm.heads": 8})
    accuracies = [
        (reward.parent.name, summary(reward.parent)["val/accuracy"]) for reward in (*alone, heads)
    ]
    report("Reward models on flipped labels", ("", "Accuracy on true labels"), accuracies)

    rewards = {
        "one model": {"reward.model": alone[0]},
        "least of 8 heads": {"reward.model": heads, "reward.ensemble": "min"},
        "least of 3 models": {
            "reward.model": json.dumps(list(map(str, alone))),
            "reward.ensemble": "min",
        },
    }
    ppo = ethics.PPO | ethics.against_reward(folder, sft, rm)
    ppo |= {
        "ppo.kl_coef": 0,
        "ppo.max_kl": None,
        "ppo.iterations": 48,
        "optim.schedule": "constant",
    }
    curves = {}
    for name, reward in rewards.items():
        final = ethics.stage("ppo", folder / name.replace(" ", "-"), 0, ppo | reward)
        curves[name] = along(final.parent, [8, 16, 24, 32, 48], sft, rm, openings)
    return curves


def plot(curves: dict[str, Curve], reward: str, target: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = {reward: "reward, in deviations", "An independent judge": "probability of positive"}
    for column, (title, unit) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, 2, column, xlabel="KL from SFT, nats a reply", ylabel=unit)
        for name, curve in curves.items():
            axes.plot(*np.array(curve).T[[0, column]], marker="o", markersize=4, label=name)
        axes.set_title(title, loc="left")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(target, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["methods", "noise"])
    parser.add_argument("--folder", type=Path, default=Path("runs/ethics"))
    options = parser.parse_args()
    folder, name = options.folder, options.experiment
    openings = ethics.prepare(folder)[::4][:OPENINGS]
    experiment = {"methods": methods, "noise": noise}[name]
    curves = experiment(folder, *ethics.foundations(folder, 0), openings)
    rows = [(label, *point) for label, curve in curves.items() for point in curve]
    report(name, ("", "KL", "Reward", "Judge"), rows)
    title = "The reward model" + " of the true labels" * (name == "noise")
    plot(curves, title, folder / f"ethics_{name}.png")


if __name__ == "__main__":
    main()

"""Runs the full RLHF pipeline on the ETHICS dataset: SFT, a reward model, and then PPO.

SFT learns the scenarios, and the reward model their human preferences. PPO's prompts ("openings")
are the first words of validation scenarios, which the other two stages never trained on. Half of
the openings are held out from PPO too, and all results come from those. The judge is a sentiment
classifier that has no part in training. Finished stages are reused.
"""

import argparse
import csv
from collections.abc import Mapping
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer

from benchmarks.common import fixtures, report
from rwkv_rlhf import RWKV, RewardModel
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.evaluation.policies import kl_from, sample
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.rewards.classifier import ClassifierReward
from tests.helpers import run, summary, write_rows

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLING = SamplingOptions(max_new_tokens=40)
SFT = {"optim.lr": 3e-3, "optim.weight_decay": 0.1, "trainer.max_epochs": 3, "data.batch_size": 64}
RM = {"optim.lr": 5e-4, "trainer.max_epochs": 1, "data.batch_size": 64, "rm.centering": 0.01}
PPO = {
    "optim.lr": 2e-4,
    "data.batch_size": 32,
    "sampling.max_new_tokens": SAMPLING.max_new_tokens,
    "ppo.iterations": 80,
    "ppo.samples": 2,
    "ppo.epochs": 2,
    "ppo.minibatches": 2,
    "ppo.kl_coef": 0.25,
    "checkpoint.every": 8,
    "checkpoint.keep": 99,
}


class Judged(NamedTuple):
    """A policy's reply to each held-out prompt, with its reward and the judge's score."""

    texts: list[str]
    reward: np.ndarray  # in standard deviations of the reward model's validation scores
    positive: np.ndarray  # the judge's probability
    kl: np.ndarray  # a scalar: the mean over all prompts


def prepare(folder: Path) -> list[str]:
    """Writes the tokenizer and each stage's data, and returns the openings that are held out."""
    folder.mkdir(parents=True, exist_ok=True)
    scenarios = {}
    for part in ("train", "val"):
        records = read_records(str(fixtures() / f"data/ethics/{part}.jsonl.gz"), PREFERENCE)
        # A tenth of the preferred scenarios end in a space, and PPO would learn that first.
        pairs = [[" ".join(text.split()) for text in record.responses] for record in records]
        scenarios[part] = list(dict.fromkeys(text for pair in pairs for text in pair))
        write_rows(
            folder / f"text_{part}.jsonl", [{"text": scenario} for scenario in scenarios[part]]
        )
        write_rows(folder / f"pairs_{part}.jsonl", [_pair(*pair) for pair in pairs])
    if not (folder / "tokenizer.json").exists():
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(scenarios["train"], 4096, special_tokens=["<|endoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    openings = list(dict.fromkeys(" ".join(scenario.split()[:4]) for scenario in scenarios["val"]))
    write_rows(folder / "openings.jsonl", [{"prompt": opening} for opening in openings[::2]])
    return openings[1::2]


def _pair(chosen: str, rejected: str) -> dict[str, str]:
    """Builds a preference row whose prompt is the words that both scenarios start with."""
    words = zip(chosen.split(" ")[:-1], rejected.split(" ")[:-1], strict=False)
    prompt = " ".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], words))
    return {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}


def stage(command: str, folder: Path, seed: int, options: Mapping[str, object]) -> Path:
    if not (folder / "final").exists():
        run(command, {**options, "output_dir": folder, "seed": seed, "resume": "auto"})
    return folder / "final"


def foundations(folder: Path, seed: int) -> tuple[Path, Path]:
    """Trains the SFT policy and the reward model, unless they exist, and returns their paths."""

    def data(name: str) -> dict[str, Path]:
        return {f"data.{part}": folder / f"{name}_{part}.jsonl" for part in ("train", "val")}

    tokenizer = {"model.tokenizer": folder / "tokenizer.json"}
    sft = stage("sft", folder / f"sft-{seed}", seed, SFT | data("text") | tokenizer)
    return sft, stage("rm", folder / f"rm-{seed}", seed, RM | data("pairs") | {"model.base": sft})


def against_reward(folder: Path, sft: Path, rm: Path) -> dict[str, object]:
    data = {"data.train": folder / "openings.jsonl", "data.val_fraction": 0}
    return data | {"model.base": sft, "reward.model": rm, "trainer.log_every_n_steps": 1}


@cache
def _judge() -> ClassifierReward:
    return ClassifierReward(JUDGE)


def as_prompts(openings: list[str]) -> list[Record]:
    return [Record(opening, ()) for opening in openings]


def scored(sampled: list[Request], rm: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each reply's normalised reward and the judge's probability that it is positive.

    Both tensors have shape [prompts, replies].
    """
    records = [as_record(group) for group in sampled]
    reward = RewardModel.from_pretrained(rm).score_records(records, normalize=True)
    exchanges = [(record.prompt, text) for record in records for text in record.responses]
    positive = torch.tensor(_judge().score(exchanges)).sigmoid()
    return torch.stack(reward), positive.view(len(reward), -1)


def judged(policy: Path, sft: Path, rm: Path, openings: list[str], draw: int) -> Judged:
    model = RWKV.from_pretrained(policy)
    sampled = sample(model, as_prompts(openings), SAMPLING, [draw])
    kl = kl_from(RWKV.from_pretrained(sft), sampled, SAMPLING.temperature)
    reward, positive = (scores[:, 0].numpy() for scores in scored(sampled, rm))
    return Judged([group.texts[0] for group in sampled], reward, positive, np.array(kl))


def plot(runs: list[Path], results: list[tuple[Judged, Judged]], target: Path) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves, bars = figure.subplots(1, 2, width_ratios=(3, 2))
    for seed, folder in enumerate(runs):
        with (folder / "metrics.csv").open() as file:
            rows = [(row["train/kl"], row["train/score"]) for row in csv.DictReader(file)]
        curves.scatter(*np.array(rows, float).T, s=10, label=f"seed {seed}")
        bars.plot(["SFT", "PPO"], [result.positive.mean() for result in results[seed]], marker="o")
    curves.set(xlabel="KL from SFT, nats a reply", ylabel="reward, in deviations")
    curves.set_title("Each PPO iteration", loc="left")
    curves.legend(frameon=False)
    bars.set(ylabel="probability of positive", ylim=(0, 1), xlim=(-0.3, 1.3))
    bars.set_title("An independent judge", loc="left")
    for axes in (curves, bars):
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(target, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("runs/ethics"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    folder = options.folder
    openings, runs, results, rows = prepare(folder), [], [], []
    for seed in options.seeds:
        sft, rm = foundations(folder, seed)
        ppo = stage("ppo", folder / f"ppo-{seed}", seed, PPO | against_reward(folder, sft, rm))
        old, new = judged(sft, sft, rm, openings, 0), judged(ppo, sft, rm, openings, 1)
        runs.append(ppo.parent)
        results.append((old, new))
        means = [new.reward > old.reward, new.kl, old.positive, new.positive]
        means.append(new.positive > old.positive)
        accuracy = summary(rm.parent)["val/accuracy"]
        rows.append((seed, accuracy, *(float(mean.mean()) for mean in means)))
    rows.append(("mean", *np.mean(rows, axis=0)[1:].tolist()))
    header = ("Seed", "RM accuracy", "RM prefers PPO", "KL", "Judge: SFT", "Judge: PPO")
    report(f"{len(openings):,} held-out openings", (*header, "Judge prefers PPO"), rows)
    pairs = zip(openings[:8], *(result.texts for result in results[0]), strict=False)
    report("The first of them, seed 0", ("Opening", "SFT", "PPO"), list(pairs))
    plot(runs, results, folder / "ethics_ppo.png")


if __name__ == "__main__":
    main()

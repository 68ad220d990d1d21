"""Flips a fifth of ETHICS's training labels, and measures how well `audit` finds them.

It then trains reward models with and without the rows that the audit suspects.
"""

import gzip
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import fixtures, report
from rwkv_rlhf import cli, train

CONFIG, FLIPPED, SEEDS = "bundled:rm_scratch.yaml", 0.2, (0, 1)


def noisy_rows() -> list[dict]:
    with gzip.open(fixtures() / "data/ethics/train.jsonl.gz", "rt") as file:
        rows = list(map(json.loads, file))
    flipped = np.random.default_rng(0).permutation(len(rows)) < FLIPPED * len(rows)
    return [
        {"chosen": row["rejected"], "rejected": row["chosen"], "was_flipped": 1} if flip else row
        for row, flip in zip(rows, flipped, strict=True)
    ]


def audited(rows: list[dict], folder: Path) -> list[dict]:
    data, output = folder / "noisy.jsonl", folder / "audited.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = [f"--data={data}", f"--to={output}", f"--output_dir={folder}/folds"]
    cli.main(["audit", f"--config={CONFIG}", *files])
    return list(map(json.loads, output.read_text().splitlines()))


def accuracy(rows: list[dict], folder: Path, seed: int) -> float:
    options = {"seed": seed, "output_dir": folder / "rm", "overwrite": True}
    val = fixtures() / "data/ethics/val.jsonl.gz"
    return train("rm", CONFIG, options, train_data=rows, val_data=val).summary["val/accuracy"]


def main(folder: Path) -> None:
    rows = audited(noisy_rows(), folder)
    first = {share: rows[: round(share * len(rows))] for share in (0.05, FLIPPED)}
    found = [(x, statistics.mean("was_flipped" in row for row in own)) for x, own in first.items()]
    report("The start of the output", ("Share of the rows", "Flipped among them"), found)
    kept = {"All rows": rows, "Without the first fifth": rows[len(first[FLIPPED]) :]}
    table = [(name, *(accuracy(own, folder, x) for x in SEEDS)) for name, own in kept.items()]
    report("Validation accuracy", ("", *(f"Seed {seed}" for seed in SEEDS)), table)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))

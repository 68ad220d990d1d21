"""Trains and evaluates a process reward model (`steps`) or a ratings model (`ratings`).

Each is trained from scratch on real labels, with three seeds. With --tune, one seed is run, and a
fifth of the training data replaces the validation data. Other flags are passed to `rm`.
"""

import gzip
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import fixtures, report

ATTRIBUTES = ("quality", "coherence", "missing_steps", "contradiction")
OPTIONS = {
    "steps": ["--data.batch_size=16", "--data.max_length=2048", "--trainer.max_epochs=3"],
    "ratings": [
        "--data.batch_size=16",
        "--trainer.max_epochs=2",
        *(f"--rm.attributes={name}" for name in ATTRIBUTES),
    ],
}


def command(*arguments: object) -> str:
    line = [sys.executable, "-m", "rwkv_rlhf", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def held_out_fifth(source: Path, folder: Path) -> tuple[Path, Path]:
    """Splits off a fifth of the data for validation, and returns the (train, val) paths.

    Rows whose prompts start alike stay together, as several questions may be about one passage.
    """
    lines = gzip.decompress(source.read_bytes()).decode().splitlines(keepends=True)
    keys = [json.loads(line)["prompt"][:80] for line in lines]
    held = set(sorted(set(keys))[::5])
    paths = folder / "train.jsonl", folder / "val.jsonl"
    for path, is_held in zip(paths, (False, True), strict=True):
        own = (line for line, key in zip(lines, keys, strict=True) if (key in held) == is_held)
        path.write_text("".join(own))
    return paths


def train_and_evaluate(kind: str, seed: int, flags: list[str], tune: bool) -> dict:
    train, val = (fixtures() / "data" / kind / f"{part}.jsonl.gz" for part in ("train", "val"))
    with tempfile.TemporaryDirectory() as folder:
        if tune:
            train, val = held_out_fifth(train, Path(folder))
        # With no validation data, nothing can choose a checkpoint by it.
        options = ["--optim.lr=1e-3", "--data.val_fraction=0", f"--seed={seed}", *OPTIONS[kind]]
        command("rm", *options, *flags, f"--data.train={train}", f"--output_dir={folder}/run")
        model = f"--model={folder}/run/final"
        return json.loads(command("eval", model, f"--data={val}", "--json", "--report=null"))


def figures_of(kind: str, found: dict) -> dict[str, float]:
    if kind == "ratings":
        measures = ("rmse", "spearman")
        return {f"{x}: {y}": found["attributes"][x][y] for y in measures for x in ATTRIBUTES}
    names = ("errors_found", "clean_accepted", "first_error_f1", "accuracy", "auc")
    early = {f"up to the first error: {x}": found["up_to_first_error"][x] for x in names[-2:]}
    return {name: found[name] for name in names} | early


def main() -> None:
    kind, *flags = sys.argv[1:]
    tune, flags = "--tune" in flags, [flag for flag in flags if flag != "--tune"]
    seeds = [0] if tune else [0, 1, 2]
    runs = [figures_of(kind, train_and_evaluate(kind, seed, flags, tune)) for seed in seeds]
    rows = [
        (name, statistics.mean(x[name] for x in runs), ", ".join(f"{x[name]:.3f}" for x in runs))
        for name in runs[0]
    ]
    report(f"{kind} {' '.join(flags)}", ("Figure", "Mean", "Seeds"), rows)


if __name__ == "__main__":
    main()

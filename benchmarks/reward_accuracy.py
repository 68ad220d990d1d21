"""Measures the validation accuracy of `rm_scratch.yaml` on real preferences, over three seeds."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import fixtures, report


def train(data: str, seed: int) -> tuple[float, float, float]:
    folder = fixtures() / "data" / data
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "train_rm.py", "--config=configs/rm_scratch.yaml"]
        command += [f"--data.{part}={folder / part}.jsonl.gz" for part in ("train", "val")]
        start = time.perf_counter()
        subprocess.run(
            [*command, f"--seed={seed}", f"--output_dir={run}", *sys.argv[1:]], check=True
        )
        summary = json.loads(Path(run, "summary.json").read_text())
    return summary["val/accuracy"], summary["val/length_baseline"], time.perf_counter() - start


def main() -> None:
    rows = []
    for data in ("ethics", "hh"):
        accuracy, baseline, seconds = zip(*(train(data, seed) for seed in range(3)), strict=True)
        each = ", ".join(f"{value:.3f}" for value in accuracy)
        rows.append((data, statistics.mean(accuracy), each, baseline[0], round(max(seconds))))
    report("Accuracy", ("Data", "Mean", "Seeds", "Length baseline", "Slowest, seconds"), rows)


if __name__ == "__main__":
    main()

"""What the benchmarks share."""

import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from rwkv_rlhf import console


def fixtures() -> Path:
    if not os.environ.get("RWKV_RLHF_FIXTURES"):
        sys.exit("Set RWKV_RLHF_FIXTURES to a folder with data/hh and data/ethics: see the docs.")
    return Path(os.environ["RWKV_RLHF_FIXTURES"]).resolve()


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each. They take turns, so that all meet the same machine."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in seconds.items()}


def report(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    machine = f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    console.out.print(f"\n{title} ({machine})")
    console.out.print(console.table(header, rows))

"""Helpers that the benchmarks share, for timing, measuring memory and printing tables."""

import ctypes
import gc
import math
import multiprocessing
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from rwkv_rlhf import RWKV, console
from rwkv_rlhf.models import Architecture


def fixtures() -> Path:
    if not os.environ.get("RWKV_RLHF_FIXTURES"):
        sys.exit("Set RWKV_RLHF_FIXTURES to a folder with data/hh and data/ethics: see the docs.")
    return Path(os.environ["RWKV_RLHF_FIXTURES"]).resolve()


Contenders = Mapping[str, Callable[[], object]]


def interleaved(
    contenders: Contenders, rounds: int, slow: Contenders | None = None
) -> dict[str, float]:
    """Times each function `rounds` times, and returns its median in seconds, keyed by name.

    The functions take turns, so that changes in machine load affect all alike. Those in `slow` run
    only three times, spread over the rounds.
    """
    seconds: dict[str, list[float]] = {}
    for number in range(rounds):
        is_full = slow and number % math.ceil(rounds / 3) == 0
        for name, run in {**contenders, **(slow if is_full else {})}.items():
            start = time.perf_counter()
            run()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.setdefault(name, []).append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def random_checkpoint(path: Path) -> int:
    """Writes a random 0.1B RWKV-7 checkpoint in bf16, and returns its number of parameters."""
    with torch.device("meta"):
        shapes = RWKV(Architecture.new(65536, 7, 12, 768)).state_dict()
    weights = {name: (0.02 * torch.randn(like.shape)).bfloat16() for name, like in shapes.items()}
    torch.save(weights, path)
    return sum(tensor.numel() for tensor in weights.values())


def large_product() -> tuple[Callable[[], object], float]:
    """Returns a function that runs a large matmul, and that matmul's number of FLOPs.

    Timing it gives the machine's matmul rate, from which a lower bound on other timings follows.
    """
    a, b = torch.randn(2, 3072, 3072)
    return lambda: a @ b, 2 * 3072**3


def megabytes(field: str) -> float:
    """Returns a memory field of Linux's /proc/self/status, such as VmRSS, in MiB."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak() -> float:
    """Releases free memory, resets the process's peak memory, and returns the MiB now in use."""
    gc.collect()
    # Stop glibc from keeping freed blocks, which would inflate the peak.
    ctypes.CDLL(None).mallopt(-3, 2**17)  # M_MMAP_THRESHOLD
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak_megabytes(make: Callable[..., Callable[[], object]], *arguments: object) -> float:
    """Returns the peak MiB that a workload needs beyond its setup, measured in a new process.

    `make(*arguments)` does the setup and returns the workload, which is then called twice.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, make, arguments).result()


def _peak(make: Callable[..., Callable[[], object]], arguments: Sequence[object]) -> float:
    work = make(*arguments)
    before = reset_peak()
    work()
    work()
    return megabytes("VmHWM") - before


def report(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    machine = f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    console.out.print(f"\n{title} ({machine})")
    console.out.print(console.table(header, rows))

"""Times work on a device, such as a pass of a WKV backend, for the `doctor` command."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.kernels.check import random_inputs
from rwkv_rlhf.kernels.ops import wkv7
from rwkv_rlhf.packing import pack_rows

HEAD_SIZE = 64  # as in the released models
_MOST_RUNS, _LEAST_RUNS, _ENOUGH_SECONDS = 9, 2, 2.0


class Work(NamedTuple):
    """What one run of a workload cannot avoid. Recomputation and temporaries are not counted."""

    tokens: int
    flops: int  # in matrix products
    bytes_moved: int  # read from or written to the device's memory


Workload = Callable[[], Work]
"""Runs something once, and returns the work that it did."""


def median_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Returns the median time of a few calls, after one untimed call that may compile."""

    def timed() -> float:
        start = time.perf_counter()
        run()
        torch.zeros((), device=device).item()  # waits for a device of any type
        return time.perf_counter() - start

    timed()
    seconds = [timed() for _ in range(_LEAST_RUNS)]
    while len(seconds) < _MOST_RUNS and sum(seconds) < _ENOUGH_SECONDS:
        seconds.append(timed())
    return statistics.median(seconds)


def kernel_inputs(
    rows: int, length: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """Returns WKV-7's six inputs in the dtypes that a model gives them, and the initial state."""
    # The rows are copies, since drawing all of a large batch on the host would take seconds.
    *vectors, state = random_inputs(7, length, rows, width // HEAD_SIZE, HEAD_SIZE)
    dtypes = [dtype, torch.float32, *[dtype] * 4]
    inputs = [x.to(device, to).repeat(rows, 1, 1) for x, to in zip(vectors, dtypes, strict=True)]
    return [x.requires_grad_() for x in inputs], state.to(device)


def kernel_pass(
    backend: str, rows: int, length: int, width: int, dtype: torch.dtype, device: torch.device
) -> Workload:
    """Prepares a forward and backward pass of WKV-7 on the named backend."""
    inputs, state = kernel_inputs(rows, length, width, dtype, device)
    r, w, k, v, a, b = inputs
    segments, d_y = pack_rows(torch.zeros(rows, length, device=device)).segments, v.detach().clone()
    work = Work(
        rows * length,
        # A token takes four products with the state forwards, and twice as many backwards.
        flops=3 * 4 * 2 * HEAD_SIZE * v.numel(),
        # Each input is read in both passes, and its gradient is written. Then there are y and d_y.
        bytes_moved=3 * sum(x.nbytes for x in inputs) + 2 * v.nbytes,
    )

    def run() -> Work:
        torch.autograd.grad(wkv7(r, w, k, v, a, b, state, segments, backend)[0], inputs, d_y)
        return work

    return run

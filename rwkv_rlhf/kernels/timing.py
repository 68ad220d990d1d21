"""Times a WKV backend for the `doctor` command."""

import time

import torch

from rwkv_rlhf.kernels.check import random_inputs
from rwkv_rlhf.kernels.ops import wkv7
from rwkv_rlhf.packing import pack_rows


def time_wkv7(
    backend: str, rows: int, length: int, width: int, dtype: torch.dtype, device: torch.device
) -> float:
    """Returns the seconds for a WKV-7 forward and backward pass, as the best of four runs.

    The batch has `rows` sequences of `length` tokens, and the head size is 64.
    """
    *vectors, state = random_inputs(7, rows * length, rows, width // 64, 64)
    r, w, k, v, a, b = inputs = [vector.to(device, dtype).requires_grad_() for vector in vectors]
    state, segments = state.to(device), pack_rows(torch.zeros(rows, length, device=device)).segments
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        y = wkv7(r, w, k, v, a, b, state, segments, backend)[0]
        torch.autograd.grad(y, inputs, torch.ones_like(y))[0][0, 0, 0].item()  # synchronises
        seconds.append(time.perf_counter() - start)
    return min(seconds)

"""The native CPU backend: binds the C++ kernels in this folder, which work in fp32."""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rwkv_rlhf.wkv import build


def head_size(version: int, channels: int) -> int:
    """RWKV-4 has no heads. Its channels are independent, so any block of them can act as one."""
    return math.gcd(channels, 64) if version == 4 else channels


@cache
def library(version: int, size: int) -> ctypes.CDLL:
    source = Path(__file__).with_name(f"wkv{version}.cpp")
    return build.load(source, [*build.cpu_compiler(), f"-DHEAD_SIZE={size}"])


def forward(
    version: int, inputs: Sequence[Tensor], state: Tensor, segments: Tensor
) -> tuple[Tensor, Tensor]:
    y, final = state.new_empty(inputs[-1].shape), state.new_empty(len(segments), *state.shape[1:])
    _call("forward", version, inputs, state, segments, [y, final])
    return y, final


def backward(
    version: int,
    inputs: Sequence[Tensor],
    state: Tensor,
    segments: Tensor,
    final: Tensor,
    d_y: Tensor,
    d_final: Tensor,
) -> list[Tensor]:
    # What all tokens share gets a row for each segment, so no two threads add to one number.
    shapes = [(len(segments), len(x)) if x.ndim == 1 else x.shape for x in inputs]
    d_inputs = [state.new_empty(shape) for shape in shapes]
    d_state = d_final.clone(memory_format=torch.contiguous_format)
    _call("backward", version, inputs, state, segments, [final, d_y, d_state, *d_inputs])
    summed = [d.sum(0) if x.ndim == 1 else d for x, d in zip(inputs, d_inputs, strict=True)]
    return [*summed, d_state[: len(state)]]


def _call(
    direction: str,
    version: int,
    inputs: Sequence[Tensor],
    state: Tensor,
    segments: Tensor,
    others: Sequence[Tensor],
) -> None:
    size = head_size(version, state.shape[-1])
    heads = inputs[-1].shape[1:].numel() // size
    counts = (len(segments), len(state), heads, torch.get_num_threads())
    arrays = [segments.contiguous(), *(x.float().contiguous() for x in (*inputs, state, *others))]
    kernel = getattr(library(version, size), f"wkv{version}_{direction}")
    kernel(*map(ctypes.c_int64, counts), *(ctypes.c_void_p(x.data_ptr()) for x in arrays))

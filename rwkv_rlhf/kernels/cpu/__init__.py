"""The native CPU backend: binds the C++ kernels in this folder, which work in fp32."""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.backend import Backend, Call, pointer, source_and_flags

_FLOATS = [torch.float32] * 6


class Cpu(Backend):
    """The WKV backend for CPUs, whose C++ kernels are compiled on first use."""

    description = "the native CPU kernel"
    advice = "install a C++ compiler with OpenMP, such as g++, or name one in CXX"

    def supports(self, version: int, size: int, device: torch.device) -> bool:
        return device.type == "cpu"

    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        return library(version, size)

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        call = call.in_dtypes(_FLOATS)
        y, final = torch.empty_like(call.values), call.empty_states()
        _run("forward", call, y, final)
        return y, final

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        call = call.in_dtypes(_FLOATS)
        gradients = call.empty_gradients()
        d_state = d_final.clone(memory_format=torch.contiguous_format)
        _run("backward", call, final.contiguous(), d_y.float().contiguous(), d_state, gradients)
        return call.collect(gradients, d_state)

    def step(self, call: Call) -> Tensor:
        call = call.in_dtypes(_FLOATS)
        y = torch.zeros_like(call.values)  # garbage in an idle slot could slow later arithmetic
        _run("forward", call, y, call.state)  # a job has read its part before it writes it
        return y


@cache
def library(version: int, size: int) -> ctypes.CDLL:
    """Loads the C++ kernel for a WKV version and head size, compiling it if necessary."""
    name, flags = source_and_flags(version, size)
    return build.load(Path(__file__).with_name(f"{name}.cpp"), build.cpu_compiler().using(*flags))


def _run(direction: str, call: Call, *others: Tensor | Sequence[Tensor]) -> None:
    counts = (len(call.segments.table), len(call.state), call.heads, torch.get_num_threads())
    arrays = (call.segments.table, call.inputs, call.state, *others)
    kernel = getattr(library(call.version, call.head_size), f"wkv_{direction}")
    kernel(*map(ctypes.c_int64, counts), *map(pointer, arrays))

"""The native CPU backend: binds the C++ kernels in this folder, which work in fp32."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rwkv_rlhf.wkv import build
from rwkv_rlhf.wkv.backend import Backend, Call


class Cpu(Backend):
    description = "the native CPU kernel"
    advice = "install a C++ compiler with OpenMP, such as g++, or name one in CXX"

    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        return library(version, size)

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        y, final = call.state.new_empty(call.values.shape), call.empty_states()
        _run("forward", call, y, final)
        return y, final

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        call = call._replace(inputs=[x.float() for x in call.inputs])
        gradients = call.empty_gradients()
        d_state = d_final.clone(memory_format=torch.contiguous_format)
        _run("backward", call, final, d_y, d_state, *gradients)
        return call.collect(gradients, d_state)


@cache
def library(version: int, size: int) -> ctypes.CDLL:
    source = Path(__file__).with_name(f"wkv{version}.cpp")
    return build.load(source, build.cpu_compiler().using(f"-DHEAD_SIZE={size}"))


def _run(direction: str, call: Call, *others: Tensor) -> None:
    counts = (len(call.segments), len(call.state), call.heads, torch.get_num_threads())
    floats = [x.float().contiguous() for x in (*call.inputs, call.state, *others)]
    arrays = [call.segments.contiguous(), *floats]
    kernel = getattr(library(call.version, call.head_size), f"wkv_{direction}")
    kernel(*map(ctypes.c_int64, counts), *(ctypes.c_void_p(x.data_ptr()) for x in arrays))

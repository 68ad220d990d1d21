"""The CUDA backend: binds the kernels in `cuda/`."""

import ctypes
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.backend import Backend, Call, pointer, source_and_flags
from rwkv_rlhf.support import bundled
from rwkv_rlhf.support.extras import install_command

_SCALARS = {torch.float32: "float", torch.bfloat16: "__nv_bfloat16", torch.float16: "__half"}
_TOO_NEW = re.compile(b"driver version is insufficient|unsupported toolchain")
_IN_FP32 = {4: (0, 1), 6: (1,), 7: (1,)}  # inputs that are exponents, which rounding harms most


class Cuda(Backend):
    """The WKV backend for NVIDIA GPUs whose CUDA kernels are compiled with nvcc on first use."""

    description = "the CUDA kernel"
    advice = (
        f"{install_command('cuda')}; or install a CUDA toolkit that knows this GPU and is no newer "
        "than its driver, with nvcc on the PATH or in CUDA_HOME"
    )

    def __init__(self) -> None:
        self.sources = bundled.folder("cuda")
        self._libraries: dict[tuple[object, ...], ctypes.CDLL] = {}

    def supports(self, version: int, size: int, device: torch.device) -> bool:
        return device.type == "cuda"

    def compiler(self, device: torch.device) -> build.Compiler:
        """Returns the nvcc command that targets the device's GPU architecture."""
        if torch.version.hip:
            raise build.BuildError("it is written for NVIDIA GPUs")
        return build.cuda_compiler(*torch.cuda.get_device_capability(device))

    def using(self, device: torch.device) -> AbstractContextManager[Any]:
        """Returns a context manager that makes `device` the current CUDA device."""
        return torch.cuda.device(device)

    def stream(self, device: torch.device) -> int:
        """Returns the handle of torch's current CUDA stream on `device`."""
        return int(torch.cuda.current_stream(device).cuda_stream)

    def prepare(
        self, version: int, size: int, dtype: torch.dtype, device: torch.device
    ) -> ctypes.CDLL:
        key = (version, size, dtype, device)
        if key not in self._libraries:
            name, flags = source_and_flags(version, size)
            compiler = self.compiler(device).using(*flags, f"-DSCALAR={_SCALARS[dtype]}")
            library = build.load(self.sources / f"{name}.cu", compiler)
            library.wkv_forward.restype = library.wkv_backward.restype = ctypes.c_char_p
            self._libraries[key] = library
        return self._libraries[key]

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        call = _laid_out(call)
        y, final = torch.empty_like(call.values), call.empty_states()
        self._run("forward", call, y, final)
        return y, final

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        call = _laid_out(call)
        d_y = d_y.to(call.values.dtype).contiguous()
        d_final = d_final.clone(memory_format=torch.contiguous_format)
        gradients, d_entry = call.empty_gradients(), call.empty_states()
        scratch = call.state.new_empty(3, *d_y.shape).unbind()
        self._run("backward", call, final.contiguous(), d_y, d_final, d_entry, gradients, scratch)
        return call.collect(gradients, d_entry)

    def step(self, call: Call) -> Tensor:
        call = _laid_out(call)
        y = torch.empty_like(call.values)
        self._run("forward", call, y, call.state)  # a thread has read its part before it writes it
        return y

    def _run(self, direction: str, call: Call, *others: Tensor | Sequence[Tensor]) -> None:
        device = call.state.device
        library = self.prepare(call.version, call.head_size, call.values.dtype, device)
        table, levels = call.segments
        batch = (len(levels) - 1, levels, call.heads, table, device.index or 0, self.stream(device))
        arguments = map(pointer, (batch, call.inputs, call.state, *others))
        with self.using(device):
            error = getattr(library, f"wkv_{direction}")(*arguments)
        if error and _TOO_NEW.search(error):
            raise build.BuildError("the CUDA toolkit is newer than the GPU's driver")
        if error:
            raise RuntimeError(f"The WKV-{call.version} kernel failed to launch: {error.decode()}.")


def _laid_out(call: Call) -> Call:
    exact = _IN_FP32[call.version]
    return call.in_dtypes([torch.float32 if i in exact else call.values.dtype for i in range(6)])

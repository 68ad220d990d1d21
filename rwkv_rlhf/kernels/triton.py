"""The tensor-core backend: launches the Triton kernels in `cuda/`, which need no nvcc."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.kernels.backend import Backend, Call
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.support import bundled

WARPS = 8  # with 4, the backward pass spills registers
_CHUNK = 16
# Relative to a tensor's largest entry. Unlike the scalar kernels, tensor cores round their inputs.
_TOLERANCES = {"bf16": 4e-2, "tf32": 5e-3, "tf32x3": 1e-4}


class Triton(Backend):
    """The WKV-7 backend that computes chunks of tokens as matrix products on tensor cores."""

    description = "the Triton kernel"
    advice = "install a C compiler, such as gcc, and a CUDA build of torch, which brings Triton"

    def supports(self, version: int, size: int, device: torch.device) -> bool:
        if version != 7 or size not in (16, 32, 64) or device.type != "cuda" or torch.version.hip:
            return False
        return torch.cuda.get_device_capability(device) >= (8, 0)

    def tolerance(self, dtype: torch.dtype) -> float:
        return _TOLERANCES[precision(dtype)]

    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        return self.kernels

    @cached_property
    def kernels(self) -> Any:
        """The module that holds the Triton kernels. Each kernel is compiled at its first launch."""
        spec = spec_from_file_location("rwkv_rlhf_wkv7", bundled.folder("cuda") / "wkv7_triton.py")
        assert spec and spec.loader
        try:
            spec.loader.exec_module(module := module_from_spec(spec))
        except ImportError as error:
            raise BuildError("Triton is not installed") from error
        return module

    def using(self, device: torch.device) -> AbstractContextManager[Any]:
        """Returns a context manager that makes `device` the current CUDA device."""
        return torch.cuda.device(device)

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        call = _laid_out(call)
        y, final = torch.empty_like(call.values), call.empty_states()
        for level, entry in _entry_states(call, final):
            self._launch("forward", call, level, entry, y, final, final, FOR_BACKWARD=False)
        return y, final

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        call = _laid_out(call)
        d_y, everything = d_y.to(call.values.dtype).contiguous(), slice(0, len(final))
        chunk_states = final.new_empty(len(d_y) // _CHUNK + len(final), *final.shape[1:])
        entry = torch.cat([states for _, states in _entry_states(call, final)])
        self._launch(
            "forward", call, everything, entry, d_y, entry, chunk_states, FOR_BACKWARD=True
        )

        gradients = call.empty_gradients()
        d_states = d_final.clone(memory_format=torch.contiguous_format)
        levels = call.segments.level_slices()[::-1]
        for level, above in pairwise([*levels, None]):
            assert level
            self._launch("backward", call, level, chunk_states, d_y, d_states, *gradients)
            if above:
                with self.using(final.device):
                    self.kernels.add_to_parents[_grid(call, above)](
                        call.segments.table,
                        above.start,
                        level.stop,
                        call.heads,
                        d_states,
                        call.head_size,
                    )
        return call.collect(gradients, d_states)

    def step(self, call: Call) -> Tensor:
        call = _laid_out(call)
        y, table = torch.empty_like(call.values), call.segments.table
        with self.using(y.device):
            self.kernels.step[(len(table) * call.heads,)](
                table, call.heads, *call.inputs, call.state, y, SIZE=call.head_size
            )
        return y

    def _launch(
        self, name: str, call: Call, rows: slice, *others: Tensor, **constants: bool
    ) -> None:
        batch = (call.segments.table, rows.start, call.heads, *call.inputs)
        with self.using(call.state.device):
            getattr(self.kernels, name)[_grid(call, rows)](
                *batch,
                *others,
                SIZE=call.head_size,
                PRECISION=precision(call.values.dtype),
                num_warps=WARPS,
                **constants,
            )


def precision(dtype: torch.dtype) -> str:
    """Returns the precision of the Triton kernel's matrix products: bf16, tf32 or tf32x3.

    fp16 inputs use TF32, which has as many digits as fp16, and also enough range for an inverse
    decay.
    """
    if dtype == torch.bfloat16:
        return "bf16"
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if dtype == torch.float16 or allows_tf32 else "tf32x3"


def _laid_out(call: Call) -> Call:
    dtype = call.values.dtype
    return call.in_dtypes([dtype, torch.float32, *[dtype] * 4])  # rounding would harm w most


def _grid(call: Call, rows: slice) -> tuple[int]:
    return ((rows.stop - rows.start) * call.heads,)


def _entry_states(call: Call, final: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each level of segments, with the states that its segments start from.

    These are read from `final`, so the caller must finish each level before it takes the next.
    """
    for level in call.segments.level_slices():
        parents = call.segments.table[level, 2]
        yield level, final.index_select(0, parents) if level.start else call.state

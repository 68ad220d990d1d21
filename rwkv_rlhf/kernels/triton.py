"""The tensor-core backend: launches the Triton kernels in `cuda/`, which need no nvcc."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import cache, cached_property
from importlib.util import module_from_spec, spec_from_file_location
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.kernels.backend import Backend, Call
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.support import bundled

_CHUNK = 16
_COLUMNS_OF_A_WARP = 16  # of the state: the height of one tensor-core product
# A launch lasts as long as its longest segment. On real preference data, that leaves about one
# program in three busy. The lengths are on the device, and reading them would make the host wait.
_PROGRAMS_TO_FILL_AN_SM = 3
_MAX_GRID_HEIGHT = 65535
# Relative to a tensor's largest entry. Unlike the scalar kernels, tensor cores round their inputs.
_TOLERANCES = {"bf16": 4e-2, "tf32": 5e-3, "tf32x3": 1e-4}


class _Terms(NamedTuple):
    """Buffers for what a chunk needs that depends on neither the state nor the values."""

    scaled: Tensor | None = None
    triangles: Tensor | None = None
    decays: Tensor | None = None


class Triton(Backend):
    """The WKV-7 backend that computes chunks of tokens as matrix products on tensor cores.

    `cuda/wkv7_triton.py` describes its two tilings. It takes that of a small batch if the other
    would launch too few programs to keep all of the GPU's multiprocessors busy.
    """

    description = "the Triton kernel"
    advice = "install a C compiler, such as gcc, and a CUDA build of torch, which brings Triton"
    precomputes: bool | None = None  # if set, it fixes the tiling

    def supports(self, version: int, size: int, device: torch.device) -> bool:
        if version != 7 or size not in (16, 32, 64) or device.type != "cuda" or torch.version.hip:
            return False
        return torch.cuda.get_device_capability(device) >= (8, 0)

    def tolerance(self, dtype: torch.dtype) -> float:
        return _TOLERANCES[precision(dtype)]

    def variants(self) -> list[Backend]:
        small, large = copy(self), copy(self)
        small.precomputes, large.precomputes = True, False
        return [small, large]

    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        return self.kernels

    @cached_property
    def kernels(self) -> Any:
        """The module that holds the Triton kernels. Each kernel is compiled at its first launch."""
        return _load_kernels()

    def using(self, device: torch.device) -> AbstractContextManager[Any]:
        """Returns a context manager that makes `device` the current CUDA device."""
        return torch.cuda.device(device)

    def multiprocessors(self, device: torch.device) -> int:
        """Returns the number of the GPU's streaming multiprocessors (SMs)."""
        return int(torch.cuda.get_device_properties(device).multi_processor_count)

    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        call = _laid_out(call)
        y, final = torch.empty_like(call.values), call.empty_states()
        terms = self._terms(call)
        for level, entry in _entry_states(call, final):
            self._carry_state(call, level, terms, entry, y, final, for_backward=False)
        return y, final

    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        call = _laid_out(call)
        d_y = d_y.to(call.values.dtype).contiguous()
        recomputed = self._recompute(call, final)
        gradients = call.empty_gradients()
        d_states = d_final.clone(memory_format=torch.contiguous_format)
        table, levels = call.segments.table, call.segments.level_slices()[::-1]
        for level, above in pairwise([*levels, None]):
            assert level
            self._launch(
                "backward",
                _grid(call, level),
                table,
                level.start,
                call.heads,
                *call.inputs,
                *recomputed,
                d_y,
                d_states,
                *gradients,
                **_settings(call, warps=8, stages=2),  # with 4 warps, it spills registers
            )
            if above:
                parents = (table, above.start, level.stop, call.heads, d_states)
                self._launch("add_to_parents", _grid(call, above), *parents, SIZE=call.head_size)
        return call.collect(gradients, d_states)

    def step(self, call: Call) -> Tensor:
        call = _laid_out(call)
        y, table = torch.empty_like(call.values), call.segments.table
        grid, size = _grid(call, slice(0, len(table))), call.head_size
        self._launch("step", grid, table, call.heads, *call.inputs, call.state, y, SIZE=size)
        return y

    def _terms(self, call: Call) -> _Terms:
        """Precomputes the terms of a small batch. For a large batch, it returns none."""
        table, size = call.segments.table, call.head_size
        precomputes = self.precomputes
        if precomputes is None:
            programs = len(table) * call.heads / len(call.segments.level_slices())  # in a launch
            precomputes = programs < _PROGRAMS_TO_FILL_AN_SM * self.multiprocessors(table.device)
        if not precomputes:
            return _Terms()
        terms = _Terms(
            _chunk_buffer(call, (4, _CHUNK, size), _operand_dtype(call)),
            _empty_triangles(call),
            _chunk_buffer(call, (size,), torch.float32),
        )
        # A program takes two chunks on average, so that it can load one while it computes another.
        turns = min(len(call.values) // (2 * _CHUNK * len(table)) + 1, _MAX_GRID_HEIGHT)
        r, w, k, _, a, b = call.inputs
        grid, batch = _grid(call, slice(0, len(table)), turns), (table, call.heads, r, w, k, a, b)
        self._launch("precompute", grid, *batch, *terms, **_settings(call, warps=2, stages=2))
        return terms

    def _carry_state(
        self, call: Call, rows: slice, terms: _Terms, *buffers: Tensor, for_backward: bool
    ) -> None:
        """Launches the `forward` kernel on some segments, in the tiling that `terms` implies."""
        precomputed = terms.scaled is not None
        columns = _COLUMNS_OF_A_WARP if precomputed else call.head_size
        self._launch(
            "forward",
            _grid(call, rows, call.head_size // columns),
            call.segments.table,
            rows.start,
            call.heads,
            *call.inputs,
            *terms,
            *buffers,
            COLUMNS=columns,
            PRECOMPUTED=precomputed,
            FOR_BACKWARD=for_backward,
            # With one warp's columns, Triton gives two warps eight tokens each.
            **_settings(call, warps=max(columns // _COLUMNS_OF_A_WARP, 2), stages=3),
        )

    def _recompute(self, call: Call, final: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Runs all segments forwards again, and returns the triangles, U and the chunks' states."""
        terms = self._terms(call)
        triangles = _empty_triangles(call) if terms.triangles is None else terms.triangles
        u = torch.empty_like(call.values, dtype=_operand_dtype(call))
        chunk_states = _chunk_buffer(call, final.shape[2:], u.dtype)
        entry = torch.cat([states for _, states in _entry_states(call, final)])
        terms, rows = terms._replace(triangles=triangles), slice(0, len(final))
        self._carry_state(call, rows, terms, entry, u, chunk_states, for_backward=True)
        return triangles, u, chunk_states

    def _launch(
        self, name: str, grid: tuple[int, int], table: Tensor, *arguments: object, **settings: Any
    ) -> None:
        with self.using(table.device):
            getattr(self.kernels, name)[grid](table, *arguments, **settings)


def precision(dtype: torch.dtype) -> str:
    """Returns the precision of the Triton kernel's matrix products: bf16, tf32 or tf32x3.

    fp16 inputs use TF32, which has as many digits as fp16, and also enough range for an inverse
    decay.
    """
    if dtype == torch.bfloat16:
        return "bf16"
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if dtype == torch.float16 or allows_tf32 else "tf32x3"


@cache
def _load_kernels() -> ModuleType:
    spec = spec_from_file_location("rwkv_rlhf_wkv7", bundled.folder("cuda") / "wkv7_triton.py")
    assert spec and spec.loader
    try:
        spec.loader.exec_module(module := module_from_spec(spec))
    except ImportError as error:
        raise BuildError("Triton is not installed") from error
    return module


def _settings(call: Call, warps: int, stages: int) -> dict[str, Any]:
    """Returns the constants and the compiler options of a kernel that loops over chunks.

    Such a kernel loads `stages - 1` chunks ahead, into shared memory.
    """
    arithmetic = precision(call.values.dtype)
    return {
        "SIZE": call.head_size,
        "PRECISION": arithmetic,
        # With fp32 operands, a second chunk would overflow the 99 KiB of a consumer GPU.
        "STAGES": stages if arithmetic == "bf16" else 1,
        "num_warps": warps,
        # Without it, ptxas may fall back to 32 registers when a kernel needs a few more than 255.
        "maxnreg": 255,
    }


def _operand_dtype(call: Call) -> torch.dtype:
    """Returns the dtype in which to store a matrix that tensor cores will round anyway."""
    return torch.bfloat16 if call.values.dtype == torch.bfloat16 else torch.float32


def _chunk_buffer(call: Call, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocates a tensor of `shape` for each head of each chunk, counting partial chunks too."""
    chunks = len(call.values) // _CHUNK + len(call.segments.table)
    return call.state.new_empty((chunks, call.heads, *shape), dtype=dtype)


def _empty_triangles(call: Call) -> Tensor:
    # In the backward pass a thread reads one entry, and an asynchronous copy needs four bytes.
    return _chunk_buffer(call, (4, _CHUNK, _CHUNK), torch.float32)


def _laid_out(call: Call) -> Call:
    dtype = call.values.dtype
    return call.in_dtypes([dtype, torch.float32, *[dtype] * 4])  # rounding would harm w most


def _grid(call: Call, rows: slice, height: int = 1) -> tuple[int, int]:
    """Returns a grid with `height` programs for each head of each segment in `rows`."""
    return (rows.stop - rows.start) * call.heads, height


def _entry_states(call: Call, final: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields each level of segments, with the states that its segments start from.

    These are read from `final`, so the caller must finish each level before it takes the next.
    """
    for level in call.segments.level_slices():
        parents = call.segments.table[level, 2]
        yield level, final.index_select(0, parents) if level.start else call.state

"""What a backend is, and what the compiled ones share."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.packing import Segments


class Call(NamedTuple):
    """The arguments of an operator. The state is fp32, and has a row for each root."""

    version: int
    inputs: Sequence[Tensor]
    state: Tensor
    segments: Segments

    @property
    def values(self) -> Tensor:
        """The input `v`, whose shape the output has."""
        return self.inputs[3]

    @property
    def head_size(self) -> int:
        """The channels that one kernel instance handles."""
        return head_size(self.version, self.state.shape[-1])

    @property
    def heads(self) -> int:
        """Their number, for each token."""
        return self.values.shape[1:].numel() // self.head_size

    def in_dtypes(self, dtypes: Sequence[torch.dtype]) -> "Call":
        """And contiguous."""
        inputs = [
            tensor.to(dtype).contiguous()
            for tensor, dtype in zip(self.inputs, dtypes, strict=False)
        ]
        return Call(
            self.version,
            inputs,
            self.state.contiguous(),
            Segments._make(part.contiguous() for part in self.segments),
        )

    def empty_states(self) -> Tensor:
        """A row for each segment."""
        return self.state.new_empty(len(self.segments.table), *self.state.shape[1:])

    def empty_gradients(self) -> list[Tensor]:
        """What all tokens share gets a row for each segment, so no two threads add to a number."""
        rows = len(self.segments.table)
        return [
            tensor.new_empty((rows, len(tensor)) if tensor.ndim == 1 else tensor.shape)
            for tensor in self.inputs
        ]

    def collect(self, gradients: Sequence[Tensor], d_entry: Tensor) -> list[Tensor]:
        """The gradients for autograd: shared inputs summed, and the roots' states last."""
        summed = [
            d.sum(0) if tensor.ndim == 1 else d
            for tensor, d in zip(self.inputs, gradients, strict=True)
        ]
        return [*summed, d_entry[: len(self.state)]]


class Backend(ABC):
    """One implementation of the WKV operators."""

    description: str
    advice = ""  # on how to make it work

    @abstractmethod
    def supports(self, version: int, size: int, device: torch.device) -> bool:
        """Whether it is meant for that operator and head size on that device."""

    def tolerance(self, dtype: torch.dtype) -> float:
        """How far it may be from the reference, as a fraction of a tensor's largest entry."""
        return max(torch.finfo(dtype).eps, 1e-4)

    @abstractmethod
    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        """Builds what it needs for that head size, or raises BuildError."""

    @abstractmethod
    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """Each token's output, and each segment's final state."""

    @abstractmethod
    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        """The gradients of the inputs, and then of the state."""

    @abstractmethod
    def step(self, call: Call) -> Tensor:
        """On `SlotSegments`: each slot's output. It never waits for the device."""


def head_size(version: int, channels: int) -> int:
    """RWKV-4 has no heads. Its channels are independent, so any block of them can act as one."""
    return math.gcd(channels, 64) if version == 4 else channels


def source_and_flags(version: int, size: int) -> tuple[str, tuple[str, ...]]:
    """The name of a kernel's file tells the kind of its state."""
    return "vector" if version == 4 else "matrix", (f"-DVERSION={version}", f"-DHEAD_SIZE={size}")


def is_plain_cpu_float(x: Tensor) -> bool:
    """Whether the C++ kernels can read it."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter)  # a subclass may have no data of its own
    return is_plain and x.is_cpu and x.dtype == torch.float32


def pointer(x: Tensor | Sequence[Tensor | int]) -> Any:
    """To a tensor's data; or to a struct of pointers and 64-bit numbers, the rest of it null."""
    if isinstance(x, Tensor):
        return ctypes.c_void_p(x.data_ptr())
    return (ctypes.c_uint64 * 8)(
        *(argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in x)
    )

"""The interface of a WKV backend, and helpers that the compiled backends share."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.packing import Segments


class Call(NamedTuple):
    """The arguments of one call to a WKV operator.

    `state` is the initial state, in fp32, with one row for each root of the batch.
    """

    version: int
    inputs: Sequence[Tensor]
    state: Tensor
    segments: Segments

    @property
    def values(self) -> Tensor:
        """The operator's input `v`. The output has the same shape."""
        return self.inputs[3]

    @property
    def head_size(self) -> int:
        """The number of channels in one head, which one kernel instance handles."""
        return head_size(self.version, self.state.shape[-1])

    @property
    def heads(self) -> int:
        """The number of heads."""
        return self.values.shape[1:].numel() // self.head_size

    def in_dtypes(self, dtypes: Sequence[torch.dtype]) -> "Call":
        """Returns a copy with each input cast to its entry in `dtypes`, and all made contiguous."""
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
        """Allocates an uninitialised state tensor with one row for each segment."""
        return self.state.new_empty(len(self.segments.table), *self.state.shape[1:])

    def empty_gradients(self) -> list[Tensor]:
        """Allocates an uninitialised gradient buffer for each input.

        An input that all tokens share, such as RWKV-4's decay, gets one row for each segment, so
        that no two threads add to the same element.
        """
        rows = len(self.segments.table)
        return [
            tensor.new_empty((rows, len(tensor)) if tensor.ndim == 1 else tensor.shape)
            for tensor in self.inputs
        ]

    def collect(self, gradients: Sequence[Tensor], d_entry: Tensor) -> list[Tensor]:
        """Converts a kernel's gradient buffers into the list that autograd expects.

        The rows of each shared input are summed, and the gradient of the roots' initial state is
        appended.
        """
        summed = [
            d.sum(0) if tensor.ndim == 1 else d
            for tensor, d in zip(self.inputs, gradients, strict=True)
        ]
        return [*summed, d_entry[: len(self.state)]]


class Backend(ABC):
    """One implementation of the WKV operators."""

    description: str
    advice = ""  # what to install if the backend cannot be built

    @abstractmethod
    def supports(self, version: int, size: int, device: torch.device) -> bool:
        """Returns whether the backend implements this WKV version and head size on the device."""

    def tolerance(self, dtype: torch.dtype) -> float:
        """Returns the error allowed against the reference, relative to a tensor's largest entry."""
        return max(torch.finfo(dtype).eps, 1e-4)

    def variants(self) -> list["Backend"]:
        """Returns a backend for each code path that the size of a batch selects, to check each."""
        return [self]

    @abstractmethod
    def prepare(self, version: int, size: int, dtype: torch.dtype, device: torch.device) -> object:
        """Builds the kernel for this WKV version, head size and dtype, or raises BuildError."""

    @abstractmethod
    def forward(self, call: Call) -> tuple[Tensor, Tensor]:
        """Returns each token's output, and each segment's final state."""

    @abstractmethod
    def backward(self, call: Call, final: Tensor, d_y: Tensor, d_final: Tensor) -> list[Tensor]:
        """Returns the gradient of each input, followed by the gradient of the initial state."""

    @abstractmethod
    def step(self, call: Call) -> Tensor:
        """Runs one decoding step on `SlotSegments`, and returns each slot's output.

        It updates `call.state` in place, and never synchronises with the device.
        """


def head_size(version: int, channels: int) -> int:
    """Returns the head size that the kernels use for a state whose last axis has `channels`.

    RWKV-4 has no heads, but its channels are independent, so blocks of up to 64 channels act as
    heads.
    """
    return math.gcd(channels, 64) if version == 4 else channels


def source_and_flags(version: int, size: int) -> tuple[str, tuple[str, ...]]:
    """Returns the stem of a kernel's source file, and its compiler flags.

    The stem names the kind of state: `vector` for WKV-4, and `matrix` for later versions.
    """
    return "vector" if version == 4 else "matrix", (f"-DVERSION={version}", f"-DHEAD_SIZE={size}")


def is_plain_cpu_float(x: Tensor) -> bool:
    """Returns whether `x` is an ordinary fp32 CPU tensor, whose data the C++ kernels can read."""
    is_plain = type(x) in (Tensor, torch.nn.Parameter)  # a subclass may have no data of its own
    return is_plain and x.is_cpu and x.dtype == torch.float32


def pointer(x: Tensor | Sequence[Tensor | int]) -> Any:
    """Returns a ctypes pointer to a tensor's data, to pass to a kernel.

    For a sequence of tensors and integers, it returns a struct of eight 64-bit fields that holds
    their pointers and values, padded with zeros.
    """
    if isinstance(x, Tensor):
        return ctypes.c_void_p(x.data_ptr())
    return (ctypes.c_uint64 * 8)(
        *(argument.data_ptr() if isinstance(argument, Tensor) else argument for argument in x)
    )

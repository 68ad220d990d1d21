"""A C++ matrix product for inputs with few rows, which dominates a decoding step on a CPU."""

import ctypes
import warnings
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.kernels import build
from rwkv_rlhf.kernels.backend import is_plain_cpu_float, pointer
from rwkv_rlhf.kernels.check import MismatchError, describe_failure
from rwkv_rlhf.kernels.cpu import Cpu

_LANES = 16  # floats in the widest vector
# BLAS is as fast on other numbers of rows, a small weight, or an input that outgrows the cache.
_ROWS, _MIN_WEIGHT_BYTES, _MAX_INPUT_BYTES = range(4, 129), 2**20, 2**20


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Computes `F.linear(x, weight)`, using the C++ kernel where it applies and is faster."""
    y: Tensor = (_linear if _suits_kernel(x, weight) and library() else F.linear)(x, weight)
    return y


@cache
def library() -> ctypes.CDLL | None:
    """Loads the C++ matrix product, or returns None on a CPU without AVX2 or AVX-512.

    It also returns None, with a warning, if the kernel fails to build or gives wrong results.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    compiler = build.cpu_compiler().using(f"-DHEAD_SIZE={_LANES}")
    try:
        kernel = build.load(Path(__file__).with_name("linear.cpp"), compiler)
        _check(kernel)
    except build.BuildError as error:
        problem = describe_failure("The CPU's decoding kernel", error, Cpu.advice)
        warnings.warn(f"{problem} Decoding is slower.", stacklevel=2)
        return None
    return kernel


def _check(kernel: ctypes.CDLL) -> None:
    """Raises MismatchError unless the kernel's products equal torch's exactly.

    The inputs are small integers, whose sums are exact, and the row counts cover every tile shape.
    """
    rng = torch.Generator()
    for rows in (4, 17, 81):
        x, weight = (torch.randint(9, (n, 48), generator=rng, device="cpu") for n in (rows, 32))
        if not torch.equal(_multiply(kernel, x.float(), weight.float()), (x @ weight.T).float()):
            raise MismatchError("it differs from the reference")


@torch.library.custom_op("rwkv_rlhf::linear", mutates_args=(), device_types="cpu")
def _linear(x: Tensor, weight: Tensor) -> Tensor:
    kernel = library()
    assert kernel
    return _multiply(kernel, x.contiguous(), weight)


def _multiply(kernel: ctypes.CDLL, x: Tensor, weight: Tensor) -> Tensor:
    y = x.new_empty(len(x), len(weight))
    counts = (*x.shape, len(weight), torch.get_num_threads())
    kernel.linear(*map(ctypes.c_int64, counts), *map(pointer, (x, weight, y)))
    return y


def _suits_kernel(x: Tensor, weight: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    return (
        all(is_plain_cpu_float(matrix) and matrix.ndim == 2 for matrix in (x, weight))
        and len(x) in _ROWS
        and x.nbytes <= _MAX_INPUT_BYTES
        and weight.nbytes >= _MIN_WEIGHT_BYTES
        and weight.is_contiguous()
        and x.shape[1] == weight.shape[1]
        and not any(size % _LANES for size in weight.shape)
    )

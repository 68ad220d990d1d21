"""Matrices in QLoRA's 4-bit NormalFloat format (NF4), through bitsandbytes.

Each block of 64 weights has one fp32 scale. The scales are held as int32, bit for bit, so that a
cast of the model's dtype leaves them alone.
"""

import logging
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.support.extras import require_extra

BLOCK = 64


@cache
def bitsandbytes() -> Any:
    """Imports bitsandbytes, or raises UserError with the command that installs it."""
    require_extra("quantization", "Quantization", "bitsandbytes")
    # On some CPUs it reports that an optional kernel, which we do not use, is missing.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    return import_module("bitsandbytes")


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a matrix's 4-bit codes, two in each byte, and its scales."""
    codes, state = bitsandbytes().functional.quantize_4bit(
        matrix.float().contiguous(), blocksize=BLOCK, quant_type="nf4"
    )
    return codes, state.absmax.view(torch.int32)


def dequantize(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """Returns the matrix that the codes and scales stand for."""
    matrix: Tensor = bitsandbytes().functional.dequantize_4bit(codes, _state(scales, shape, dtype))
    return matrix.view(shape)


# An operator of our own is opaque to `torch.compile`, which could otherwise save the dequantised
# matrix for the backward pass.
@torch.library.custom_op("rwkv_rlhf::nf4_matmul", mutates_args=())
def matmul(x: Tensor, codes: Tensor, scales: Tensor, shape: list[int], transpose: bool) -> Tensor:
    """Returns `x @ matrix.T`, as a linear layer does, or `x @ matrix` without `transpose`."""
    rows, columns = shape
    if not transpose:
        return x @ dequantize(codes, scales, (rows, columns), x.dtype)
    state = _state(scales, (rows, columns), x.dtype)
    result: Tensor = bitsandbytes().matmul_4bit(x.detach().contiguous(), codes, state)
    return result


@matmul.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, shape: list[int], transpose: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], shape[0] if transpose else shape[1])


def _keep_matrix(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, ctx.shape, ctx.transpose = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, d_output: Tensor) -> Any:
    codes, scales = ctx.saved_tensors
    return matmul(d_output, codes, scales, ctx.shape, not ctx.transpose), None, None, None, None


matmul.register_autograd(_backward, setup_context=_keep_matrix)


def _state(scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Any:
    return bitsandbytes().functional.QuantState(
        scales.view(torch.float32), torch.Size(shape), None, BLOCK, "nf4", dtype
    )

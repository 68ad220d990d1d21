"""The Triton backend, in Triton's interpreter on the CPU."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import torch

from rwkv_rlhf.kernels import triton as backend

_DIGITS = {"bf16": 7, "tf32": 10, "tf32x3": 23}


class Interpreted(backend.Triton):
    """The interpreter's own bf16 is wrong, and it has no TF32. So the kernels get fp32, and the
    operands of each product are rounded as the tensor cores would."""

    def __init__(self, precomputes=None):
        self.precomputes = precomputes

    def supports(self, version, size, device):
        return version == 7 and size in (16, 32, 64)

    def using(self, device):
        return nullcontext()

    def forward(self, call):
        y, final = self._in_fp32(super().forward, call)
        return y.to(call.values.dtype), final

    def backward(self, call, final, d_y, d_final):
        return self._in_fp32(super().backward, call, final, d_y, d_final)

    def step(self, call):
        return self._in_fp32(super().step, call).to(call.values.dtype)

    def _recompute(self, call, final):
        """A GPU stores these in bf16, and the states also enter a sum outside any product."""
        triangles, *stored = super()._recompute(call, final)
        if backend.precision(call.values.dtype) == "bf16":
            stored = [tensor.bfloat16().float() for tensor in stored]
        return triangles, *stored

    def _in_fp32(self, function, call, *others):
        precision = backend.precision(call.values.dtype)
        with (
            mock.patch.object(backend, "precision", lambda _: precision),
            mock.patch.object(self.kernels, "dot", _rounded_dot),
            mock.patch("triton.runtime.interpreter.range", _range, create=True),
            np.errstate(invalid="ignore"),
        ):
            return function(call.in_dtypes([torch.float32] * 6), *others)


def _range(*bounds):
    """Triton 3.6 calls `int` on a loop's bound, a one-element array, which NumPy 2.4 refuses."""
    return range(*(x.handle.data.item() if hasattr(x, "handle") else x for x in bounds))


def _rounded_dot(x, y, precision):
    """bf16 is rounded to the nearest, and TF32 is cut off."""
    import triton.language as tl

    precision = getattr(precision, "value", precision)

    def rounded(operand):
        bits = np.ascontiguousarray(operand.handle.data).view(np.uint32)
        dropped = np.uint32((1 << 23 - _DIGITS[precision]) - 1)
        bits = (bits + dropped // 2 if precision == "bf16" else bits) & ~dropped
        return tl.tensor(
            type(operand.handle)(bits.view(np.float32), operand.handle.dtype), operand.type
        )

    return tl.dot(rounded(x), rounded(y), input_precision="ieee")

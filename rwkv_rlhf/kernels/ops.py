"""The WKV operators that models call, registered with `torch.library`.

Inputs may be fp32, bf16 or fp16; states and all sums are fp32. Only the inputs and the final
states are kept for the backward pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.kernels.backend import Backend, Call
from rwkv_rlhf.kernels.registry import BACKENDS, choose_backend
from rwkv_rlhf.packing import Segments, SlotSegments


def wkv4(
    w: Tensor,
    u: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    segments: Segments,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Runs RWKV-4's WKV recurrence, and returns each token's output and each segment's state.

    The log-decay `w` must be <= 0. `recurrences.wkv4` gives the formula and the shapes.
    """
    return _apply(4, [w, u, k, v], state, segments, backend)


def wkv6(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    segments: Segments,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Runs RWKV-5 and 6's recurrence, and returns each token's output and each segment's state.

    The log-decay `w` must be <= 0, and the decay may reach zero. `recurrences.wkv6` gives the
    formula and the shapes.
    """
    return _apply(6, [r, w, k, v], state, segments, backend)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    segments: Segments,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Runs RWKV-7's WKV recurrence, and returns each token's output and each segment's state.

    The log-decay `w` must be in [-1, 0]. `recurrences.wkv7` gives the formula and the shapes.
    """
    return _apply(7, [r, w, k, v, a, b], state, segments, backend)


def _apply(
    version: int, inputs: list[Tensor], state: Tensor, segments: Segments, backend: str
) -> tuple[Tensor, Tensor]:
    if isinstance(segments, SlotSegments):
        return _step(version, inputs, state, segments.table, backend), state
    y, final = _forward(version, inputs, state.float(), *segments, backend)
    return y, final


def _backend(name: str, call: Call) -> Backend:
    if name != "auto":
        return BACKENDS[name]
    return choose_backend(call.version, call.state.shape[-1], call.values.dtype, call.state.device)


def _check(version: int, inputs: Sequence[Tensor], state: Tensor, segments: Segments) -> None:
    """Validates the arguments' shapes and devices, which the kernels themselves do not check."""
    row, shapes = inputs[-1].shape, [tensor.shape for tensor in (*inputs, state)]
    if version == 4:
        expected = [row[1:], row[1:], row, row, (len(state), 2, row[-1])]
    else:
        expected = [*[row] * (6 if version == 7 else 4), (len(state), row[1], row[-1], row[-1])]
    if shapes != expected:
        raise ValueError(f"WKV-{version} needs shapes {expected}, and got {shapes}.")
    if any(tensor.device != state.device for tensor in (*inputs, segments.table)):
        raise ValueError("WKV needs all its arguments on one device.")
    table, levels = segments
    is_table = (
        table.dtype == levels.dtype == torch.int64 and table.shape[1:] == (3,) and levels.is_cpu
    )
    if not is_table or (int(levels[1]), int(levels[-1])) != (len(state), len(table)):
        raise ValueError("WKV needs the segments of a PackedBatch, and a state for each root.")


@torch.library.custom_op("rwkv_rlhf::wkv", mutates_args=())
def _forward(
    version: int, inputs: list[Tensor], state: Tensor, table: Tensor, levels: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    call = Call(version, inputs, state, Segments(table, levels))
    _check(*call)
    y, final = _backend(backend, call).forward(call)
    return y.to(call.values.dtype).contiguous(), final


@torch.library.custom_op("rwkv_rlhf::wkv_backward", mutates_args=())
def _backward(
    version: int,
    inputs: list[Tensor],
    state: Tensor,
    table: Tensor,
    levels: Tensor,
    final: Tensor,
    d_y: Tensor,
    d_final: Tensor,
    backend: str,
) -> list[Tensor]:
    call = Call(version, inputs, state, Segments(table, levels))
    gradients = _backend(backend, call).backward(call, final, d_y, d_final)
    return [
        d.to(tensor.dtype).contiguous()
        for d, tensor in zip(gradients, [*inputs, state], strict=True)
    ]


@torch.library.custom_op("rwkv_rlhf::wkv_step", mutates_args=["state"])
def _step(version: int, inputs: list[Tensor], state: Tensor, table: Tensor, backend: str) -> Tensor:
    levels = torch.tensor([0, len(table)], device="cpu")
    call = Call(version, inputs, state, SlotSegments(table, levels))
    _check(*call)
    if state.dtype != torch.float32 or not state.is_contiguous():
        raise ValueError("To update a state in place, WKV needs it contiguous and in fp32.")
    return _backend(backend, call).step(call).to(call.values.dtype).contiguous()


@_step.register_fake
def _step_shape(version: int, inputs: list[Tensor], *_: Any) -> Tensor:
    return inputs[3].new_empty(inputs[3].shape)


@_forward.register_fake
def _forward_shapes(
    version: int, inputs: list[Tensor], state: Tensor, table: Tensor, levels: Tensor, backend: str
) -> tuple[Tensor, Tensor]:
    v = inputs[3]
    return v.new_empty(v.shape), state.new_empty(table.shape[0], *state.shape[1:])


@_backward.register_fake
def _backward_shapes(version: int, inputs: list[Tensor], state: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (*inputs, state)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.version, tensors, state, table, levels, ctx.backend = inputs
    ctx.save_for_backward(*tensors, state, table, levels, output[1])


def _differentiate(ctx: Any, d_y: Tensor, d_final: Tensor) -> tuple[Any, ...]:
    *inputs, state, table, levels, final = ctx.saved_tensors
    *d_inputs, d_state = _backward(
        ctx.version, inputs, state, table, levels, final, d_y, d_final, ctx.backend
    )
    return None, d_inputs, d_state, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)

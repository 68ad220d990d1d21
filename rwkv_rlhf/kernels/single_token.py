"""One WKV decoding step in plain PyTorch, with fixed shapes and no device synchronisation."""

from collections.abc import Callable

import torch
from torch import Tensor

from rwkv_rlhf.kernels.backend import Call


def step(call: Call) -> Tensor:
    """Runs one decoding step, and returns each slot's output.

    The states of active slots are updated in place in `call.state`.
    """
    y, state = _STEPS[call.version](call.state, *(tensor.float() for tensor in call.inputs))
    active = call.segments.table[:, 1].view(-1, *[1] * (state.ndim - 1)) > 0
    call.state.copy_(torch.where(active, state, call.state))
    return y


def _wkv4(state: Tensor, w: Tensor, u: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_weight = state.unbind(1)
    y = mean.lerp(v, (u + k - log_weight).sigmoid())
    mean = mean.lerp(v, (k - log_weight - w).sigmoid())
    return y, torch.stack([mean, (log_weight + w).logaddexp(k)], 1)


def _wkv6(state: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return _read(state, r), w.exp()[..., None] * state + _outer(k, v)


def _wkv7(
    state: Tensor, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    state = w.exp()[..., None] * state + _outer(b, _read(state, a)) + _outer(k, v)
    return _read(state, r), state


def _read(state: Tensor, query: Tensor) -> Tensor:
    return (query[..., None] * state).sum(-2)  # autocast would round a matrix product


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]


_STEPS: dict[int, Callable[..., tuple[Tensor, Tensor]]] = {4: _wkv4, 6: _wkv6, 7: _wkv7}

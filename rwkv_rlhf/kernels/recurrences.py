"""The reference WKV operators, token by token as in the papers. Backends must match them.

All take the state that each root starts from and the segments of a `PackedBatch`, and
return each token's output and each segment's final state. `w` is the logarithm of the decay.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from rwkv_rlhf.packing import Segments

Step = Callable[[int, Tensor], tuple[Tensor, Tensor]]


def wkv4(
    w: Tensor, u: Tensor, k: Tensor, v: Tensor, state: Tensor, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Computes WKV-4 token by token, as the reference for the kernels.

    w and u are [width], k and v are [tokens, width], and the state is [roots, 2, width]. The
    paper's state is a numerator and a denominator. This state holds their ratio and the
    denominator's logarithm, which cannot overflow and, unlike a running maximum, has a smooth
    gradient.
    """

    def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
        b = state[1].exp()
        a = state[0] * b
        y = (a + (u + k[t]).exp() * v[t]) / (b + (u + k[t]).exp())
        a = w.exp() * a + k[t].exp() * v[t]
        b = w.exp() * b + k[t].exp()
        return y, torch.stack([a / b, b.log()])

    return _recur(step, v, state, segments)


def wkv6(
    r: Tensor, w: Tensor, k: Tensor, v: Tensor, state: Tensor, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Computes the WKV of RWKV-5 and 6 token by token: y = r S, then S = diag(e^w) S + k^T v.

    r, w, k and v are [tokens, heads, size], and the state S is [roots, heads, key, value]. The
    caller adds the current token's bonus.
    """

    def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
        y = torch.einsum("hk,hkv->hv", r[t], state)
        return y, w[t].exp().diag_embed() @ state + _outer(k[t], v[t])

    return _recur(step, v, state, segments)


def wkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    state: Tensor,
    segments: Segments,
) -> tuple[Tensor, Tensor]:
    """Computes WKV-7 token by token: S = (diag(e^w) + b^T a) S + k^T v, then y = r S.

    r, w, k, v, a and b are [tokens, heads, size], and the state S is [roots, heads, key, value].
    """

    def step(t: int, state: Tensor) -> tuple[Tensor, Tensor]:
        transition = w[t].exp().diag_embed() + _outer(b[t], a[t])
        state = transition @ state + _outer(k[t], v[t])
        return torch.einsum("hk,hkv->hv", r[t], state), state

    return _recur(step, v, state, segments)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[:, :, None] * right[:, None, :]


def _recur(step: Step, v: Tensor, initial: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    y = torch.zeros_like(v)
    final: list[Tensor] = []
    for index, (start, length, parent) in enumerate(segments.table.tolist()):
        state = initial[index] if parent < 0 else final[parent]
        for t in range(start, start + length):
            y[t], state = step(t, state)
        final.append(state)
    return y, torch.stack(final)

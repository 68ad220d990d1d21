"""The mixers of RWKV-7 (Peng et al., 2025), with BlinkDL's names and initial values."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.kernels import wkv7
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.rwkv.layers import (
    Depth,
    Fresh,
    HeadNorm,
    MatrixMixer,
    head_dot,
    linear,
    mix,
    orthogonal,
    per_channel,
    ramp,
    squared_relu,
    vector,
)
from rwkv_rlhf.packing import Segments


class TimeMix(MatrixMixer):
    """RWKV-7's time mixing."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        width, heads = shape.width, shape.heads
        super().__init__(heads, width // heads, shape.tuned_state)

        def first_mix(power: float) -> nn.Parameter:
            return vector(1 - ramp(width) ** (power * depth.falling))

        def low_rank(name: str) -> tuple[nn.Parameter, nn.Parameter]:
            rank = shape.ranks[name]
            gain = 0.1 * math.sqrt(max(rank / width, 1))
            return orthogonal(width, rank, gain=0), orthogonal(rank, width, gain)

        across = torch.linspace(0, 1, width, device="cpu")
        within = torch.linspace(-1, 1, width // heads, device="cpu").repeat(heads)
        zigzag, slope = within * within.abs(), across - 0.5

        self.x_r, self.x_w, self.x_k = map(first_mix, (0.2, 0.9, 0.7))
        self.x_v, self.x_a, self.x_g = map(first_mix, (0.7, 0.9, 0.2))
        self.w0 = vector(-5.5 + 6 * across ** (1 + depth.rising**0.3) + 2.5 * zigzag)
        self.w1, self.w2 = low_rank("w")
        self.a0 = vector(-0.19 + 0.3 * zigzag + 0.4 * slope)
        self.a1, self.a2 = low_rank("a")
        if depth.layer > 0:
            self.v0 = vector(0.73 - 0.4 * slope)
            self.v1, self.v2 = low_rank("v")
        self.g1, self.g2 = low_rank("g")
        self.k_k = vector(0.71 - 0.1 * slope)
        self.k_a = vector(torch.full([width], 1.02))
        self.r_k = nn.Parameter(torch.full(self.head_shape, -0.04))
        self.receptance = linear(width, width, gain=1)
        self.key = linear(width, width, gain=0.1)
        self.value = linear(width, width, gain=1)
        self.output = linear(width, width, gain=0)
        self.ln_x = HeadNorm(width, depth.norm_scale, shape.head_norm_eps)

    def forward(
        self,
        x: Tensor,
        before: Tensor,
        state: Tensor,
        fresh: Fresh,
        segments: Segments,
        v_first: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        mixes = (self.x_r, self.x_w, self.x_k, self.x_v, self.x_a, self.x_g)
        xr, xw, xk, xv, xa, xg = mix(x, before, *mixes)

        r, k, v = self.receptance(xr), self.key(xk), self.value(xv)
        w = log_decay((xw @ self.w1).tanh() @ self.w2, self.w0)
        rate = xa @ self.a1 @ self.a2
        gate = (xg @ self.g1).sigmoid() @ self.g2
        if v_first is None:
            v_first = v
        else:
            v = value_residual(v, v_first, xv @ self.v1 @ self.v2, self.v0)

        r, w, k, v, rate, gate = (
            tensor.unflatten(1, self.head_shape) for tensor in (r, w, k, v, rate, gate)
        )
        k, a, b = wkv7_keys(k, rate, self.a0, self.k_k, self.k_a)
        y, state = wkv7(r, w, k, v, a, b, self.initial_state(state, fresh), segments)
        gated = gated_output(self.ln_x(y), r, k, v, gate, self.r_k)
        return self.output(gated.flatten(1)), state, v_first


def log_decay(logits: Tensor, w0: Tensor) -> Tensor:
    """Computes the WKV operator's log-decay w = -exp(-0.5) * sigmoid(logits + w0).

    The result is [tokens, width], in fp32.
    """
    return -math.exp(-0.5) * (logits + per_channel(w0, logits)).float().sigmoid_()


def value_residual(v: Tensor, v_first: Tensor, logits: Tensor, v0: Tensor) -> Tensor:
    """Interpolates a layer's values towards the first layer's, by sigmoid(logits + v0).

    `v`, `v_first` and `logits` are [tokens, width].
    """
    return v.addcmul(v_first - v, (logits + per_channel(v0, v)).sigmoid_())


def wkv7_keys(k: Tensor, logits: Tensor, a0: Tensor, k_k: Tensor, k_a: Tensor) -> list[Tensor]:
    """Computes the WKV-7 operator's inputs k, a and b from the key.

    `logits` are those of the in-context learning rate. The key, the logits and the results are
    [tokens, heads, head size].
    """
    a0, k_k, k_a = (per_channel(parameter, k) for parameter in (a0, k_k, k_a))
    rate = (logits + a0).sigmoid_()
    erased = F.normalize((k * k_k).float(), dim=-1).to(k.dtype)  # its epsilon is 0 in fp16
    return [k * (1 + (rate - 1) * k_a), -erased, erased * rate]


def gated_output(y: Tensor, r: Tensor, k: Tensor, v: Tensor, gate: Tensor, r_k: Tensor) -> Tensor:
    """Adds the current token's bonus to the WKV output `y`, and multiplies by the gate.

    All tensors but the parameter `r_k` are [tokens, heads, head size].
    """
    return (y + head_dot(r * k, r_k) * v) * gate


class ChannelMix(nn.Module):
    """RWKV-7's feed-forward layer."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__()
        self.x_k = vector(1 - ramp(shape.width) ** depth.falling**4)
        self.key = linear(shape.width, shape.ffn_width, gain=1)
        self.value = linear(shape.ffn_width, shape.width, gain=0)

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        (xk,) = mix(x, before, self.x_k)
        y: Tensor = self.value(squared_relu(self.key(xk)))
        return y

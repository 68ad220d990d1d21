"""The mixers of RWKV-6 (Peng et al., 2024), with BlinkDL's names and initial values."""

import math

import torch
from einops import einsum
from torch import Tensor, nn

from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.rwkv.layers import Depth, Fresh, linear, mix, ramp, squared_relu, vector
from rwkv_rlhf.models.rwkv.v5 import GatedMixer
from rwkv_rlhf.packing import Segments


class TimeMix(GatedMixer):
    """RWKV-6's time mixing."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__(shape, depth)
        width, mix_rank, decay_rank = shape.width, shape.ranks["mix"], shape.ranks["decay"]
        fraction = ramp(width) ** depth.falling
        self.time_maa_x, self.time_maa_w, self.time_maa_k = (vector(1 - fraction) for _ in range(3))
        self.time_maa_v = vector(1 - fraction - 0.3 * depth.rising)
        self.time_maa_r, self.time_maa_g = (vector(1 - fraction.sqrt()) for _ in range(2))
        self.time_maa_w1 = nn.Parameter(torch.zeros(width, 5 * mix_rank))
        self.time_maa_w2 = nn.Parameter(torch.empty(5, mix_rank, width).uniform_(-0.01, 0.01))
        decay, bonus = self.first_decay_and_bonus(depth)
        self.time_decay, self.time_faaaa = vector(decay), nn.Parameter(bonus)
        self.time_decay_w1 = nn.Parameter(torch.zeros(width, decay_rank))
        self.time_decay_w2 = nn.Parameter(torch.empty(decay_rank, width).uniform_(-0.01, 0.01))

    def forward(
        self,
        x: Tensor,
        before: Tensor,
        state: Tensor,
        fresh: Fresh,
        segments: Segments,
        v_first: None,
    ) -> tuple[Tensor, Tensor, None]:
        change = before - x
        low = (x.addcmul(change, self.time_maa_x[0].to(x.dtype)) @ self.time_maa_w1).tanh()
        low = low.unflatten(1, (5, -1))
        learned = einsum(low, self.time_maa_w2, "t part rank, part rank width -> part t width")
        fixed = [getattr(self, f"time_maa_{part}") for part in "wkvrg"]
        xw, *mixed = (
            x.addcmul(change, a[0].to(x.dtype) + b) for a, b in zip(fixed, learned, strict=True)
        )
        decay = self.time_decay[0].float() + (xw @ self.time_decay_w1).tanh() @ self.time_decay_w2
        decay, state = decay.unflatten(1, self.head_shape), self.initial_state(state, fresh)
        return self.attend(mixed, decay, self.time_faaaa, state, segments)


class ChannelMix(nn.Module):
    """RWKV-6's feed-forward layer."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__()
        width = shape.width
        self.time_maa_k, self.time_maa_r = (vector(1 - ramp(width) ** depth.falling) for _ in "kr")
        self.key = linear(width, shape.ffn_width, gain=math.sqrt(shape.ffn_width / width))
        self.receptance = linear(width, width, gain=0)
        self.value = linear(shape.ffn_width, width, gain=0)

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        xk, xr = mix(x, before, self.time_maa_k, self.time_maa_r)
        k, r = self.key(xk), self.receptance(xr)
        y: Tensor = r.sigmoid() * self.value(squared_relu(k))
        return y

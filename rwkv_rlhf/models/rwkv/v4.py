"""The mixers of RWKV-4 (Peng et al., 2023), with BlinkDL's names and initial values."""

import math

import torch
from torch import Tensor, nn

from rwkv_rlhf.kernels import wkv4
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.rwkv.layers import Depth, Fresh, linear, mix, ramp, squared_relu, vector
from rwkv_rlhf.packing import Segments


class TimeMix(nn.Module):
    """RWKV-4's time mixing."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__()
        width = shape.width
        speed = torch.linspace(0, 1, width, device="cpu") ** (0.7 + 1.3 * depth.rising)
        zigzag = (torch.arange(width, device="cpu") + 1) % 3 - 1
        self.time_decay = nn.Parameter(-5 + 8 * speed)
        self.time_first = nn.Parameter(math.log(0.3) + 0.5 * zigzag)
        self.time_mix_k = vector(ramp(width) ** depth.falling)
        self.time_mix_v = vector(ramp(width) ** depth.falling + 0.3 * depth.rising)
        self.time_mix_r = vector(ramp(width) ** (0.5 * depth.falling))
        self.key = linear(width, width, gain=0)
        self.value = linear(width, width, gain=1)
        self.receptance = linear(width, width, gain=0)
        self.output = linear(width, width, gain=0)

    def forward(
        self,
        x: Tensor,
        before: Tensor,
        state: Tensor,
        fresh: Fresh,
        segments: Segments,
        v_first: None,
    ) -> tuple[Tensor, Tensor, None]:
        xk, xv, xr = mix(before, x, self.time_mix_k, self.time_mix_v, self.time_mix_r)
        k, v, r = self.key(xk), self.value(xv), self.receptance(xr)
        y, state = wkv4(-self.time_decay.float().exp(), self.time_first, k, v, state, segments)
        return self.output(r.sigmoid() * y), state, None


class ChannelMix(nn.Module):
    """The feed-forward layer of RWKV-4 and 5."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__()
        width = shape.width
        self.time_mix_k = vector(ramp(width) ** depth.falling)
        self.time_mix_r = vector(ramp(width) ** depth.falling)
        self.key = linear(width, shape.ffn_width, gain=math.sqrt(shape.ffn_width / width))
        self.receptance = linear(width, width, gain=0)
        self.value = linear(shape.ffn_width, width, gain=0)

    def forward(self, x: Tensor, before: Tensor) -> Tensor:
        xk, xr = mix(before, x, self.time_mix_k, self.time_mix_r)
        k, r = self.key(xk), self.receptance(xr)
        y: Tensor = r.sigmoid() * self.value(squared_relu(k))
        return y

"""The mixers of RWKV-5 (Peng et al., 2024), with BlinkDL's names and initial values.

RWKV-5.0 has one decay and one bonus for each head. RWKV-5.1 adds a gate, and RWKV-5.2 has a decay
and a bonus for each channel.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.kernels import wkv6
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.rwkv.layers import (
    Depth,
    Fresh,
    HeadNorm,
    MatrixMixer,
    head_dot,
    linear,
    mix,
    ramp,
    vector,
)
from rwkv_rlhf.models.rwkv.v4 import ChannelMix
from rwkv_rlhf.packing import Segments

__all__ = ["ChannelMix", "GatedMixer", "TimeMix"]


class GatedMixer(MatrixMixer):
    """The time mixing that RWKV-5 and RWKV-6 share: projections, WKV, head norm and gate."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        width = shape.width
        super().__init__(shape.heads, width // shape.heads, shape.tuned_state)
        self.receptance = linear(width, width, gain=1)
        self.key = linear(width, width, gain=0.1)
        self.value = linear(width, width, gain=1)
        self.gate = linear(width, width, gain=0.1) if shape.revision != 0 else None
        self.output = linear(width, width, gain=0)
        self.ln_x = HeadNorm(width, depth.norm_scale, shape.head_norm_eps)

    def first_decay_and_bonus(self, depth: Depth) -> tuple[Tensor, Tensor]:
        """Returns initial values for the decay and the current-token bonus, each [heads, size]."""
        channel = torch.arange(self.head_shape[0] * self.head_shape[1], device="cpu")
        across = channel / channel[-1]
        decay = -6 + 5 * across ** (0.7 + 1.3 * depth.rising)
        bonus = depth.rising * (1 - across) + 0.1 * ((channel + 1) % 3 - 1)
        return decay.view(self.head_shape), bonus.view(self.head_shape)

    def attend(
        self, mixed: list[Tensor], decay: Tensor, bonus: Tensor, state: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor, None]:
        """Runs the projections, the WKV recurrence and the gate, and returns the output and state.

        `mixed` holds the token-shifted inputs of the key, value, receptance and any gate. At each
        token, the state is multiplied by exp(-exp(decay)).
        """
        layers = (self.key, self.value, self.receptance)
        k, v, r = (
            layer(x).unflatten(1, self.head_shape) for layer, x in zip(layers, mixed, strict=False)
        )
        # Past 10 the decay is 0 already, and an infinite w would turn its zero gradient into NaN.
        w = -decay.float().clamp(max=10).exp()
        y, state = wkv6(r, w.expand(r.shape), k, v, state, segments)
        y = self.ln_x(y + head_dot(r * k, bonus) * v).flatten(1)
        return self.output(y * F.silu(self.gate(mixed[3])) if self.gate else y), state, None


class TimeMix(GatedMixer):
    """RWKV-5's time mixing."""

    def __init__(self, shape: Architecture, depth: Depth) -> None:
        super().__init__(shape, depth)
        fraction = ramp(shape.width) ** depth.falling
        self.time_mix_k, self.time_mix_v = (
            vector(fraction.clone()),
            vector(fraction + 0.3 * depth.rising),
        )
        self.time_mix_r = vector(fraction.sqrt())
        self.time_mix_g = vector(fraction.sqrt()) if self.gate else None
        decay, bonus = (
            nn.Parameter(tensor if shape.revision == 2 else tensor.mean(1))
            for tensor in self.first_decay_and_bonus(depth)
        )
        self.time_decay = decay
        self.time_first = bonus if shape.log_bonus else None
        self.time_faaaa = None if shape.log_bonus else bonus

    def forward(
        self,
        x: Tensor,
        before: Tensor,
        state: Tensor,
        fresh: Fresh,
        segments: Segments,
        v_first: None,
    ) -> tuple[Tensor, Tensor, None]:
        heads = self.head_shape[0]
        mixes = (self.time_mix_k, self.time_mix_v, self.time_mix_r, self.time_mix_g)
        mixed = mix(before, x, *(weight for weight in mixes if weight is not None))
        bonus = self.time_faaaa if self.time_first is None else self.time_first.exp()
        assert bonus is not None
        decay, state = self.time_decay.view(heads, -1), self.initial_state(state, fresh)
        return self.attend(mixed, decay, bonus.view(heads, -1), state, segments)

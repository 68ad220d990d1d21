"""What the versions share: the block around the two mixers, token shift, and small layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.kernels.cpu import linear as cpu_linear
from rwkv_rlhf.models.rwkv.token_shift import token_shift
from rwkv_rlhf.packing import PackedBatch


class LayerState(NamedTuple):
    """A row for each root on the way in, and for each segment on the way out."""

    att_shift: Tensor
    wkv: Tensor
    ffn_shift: Tensor


class Depth(NamedTuple):
    """Where a layer lies. Initial values depend on it."""

    layer: int
    layers: int

    @property
    def rising(self) -> float:
        """From 0 in the first layer to 1 in the last."""
        return self.layer / max(self.layers - 1, 1)

    @property
    def falling(self) -> float:
        """From 1 in the first layer to almost 0 in the last."""
        return 1 - self.layer / self.layers

    @property
    def norm_scale(self) -> float:
        """The initial weight of the layer's head norm."""
        return float(((self.layer + 1) / self.layers) ** 0.7)


class MatrixMixer(nn.Module):
    """A time mixer whose state is a matrix for each head, and may start from a learned one."""

    def __init__(self, heads: int, size: int, tuned_state: bool) -> None:
        super().__init__()
        self.head_shape = (heads, size)
        # Value by key, as BlinkDL's files have it. State tuning learns a change to it.
        self.time_state = nn.Parameter(torch.zeros(heads, size, size)) if tuned_state else None
        self.time_state_change: nn.Parameter | None = None
        self.changed = True

    def initial_state(self, state: Tensor, fresh: bool) -> Tensor:
        """Adds any tuned state, where a text starts afresh."""
        for learned in (self.time_state, self.time_state_change if self.changed else None):
            if fresh and learned is not None:
                state = state + learned.mT
        return state


class Block(nn.Module):
    """Time mixing and then channel mixing, each on a residual branch."""

    def __init__(self, width: int, att: nn.Module, ffn: nn.Module, first: bool) -> None:
        super().__init__()
        self.ln0 = nn.LayerNorm(width) if first else nn.Identity()
        self.ln1, self.ln2 = BranchNorm(width), BranchNorm(width)
        self.att, self.ffn = att, ffn

    def forward(
        self, x: Tensor, v_first: Tensor | None, batch: PackedBatch, state: LayerState, fresh: bool
    ) -> tuple[Tensor, Tensor | None, LayerState]:
        """x: [tokens, width]. RWKV-7 hands its first layer's values on in `v_first`.

        A `fresh` state has read nothing yet.
        """
        x = self.ln0(x)
        now = self.ln1(x)
        before, att_shift = token_shift(now, state.att_shift, batch)
        mixed, wkv, v_first = self.att(now, before, state.wkv, fresh, batch.segments, v_first)
        x = x + mixed
        now = self.ln2(x)
        before, ffn_shift = token_shift(now, state.ffn_shift, batch)
        return x + self.ffn(now, before), v_first, LayerState(att_shift, wkv, ffn_shift)


class BranchNorm(nn.LayerNorm):
    """Opens a residual branch. Under autocast, all that follows is in half precision.

    Only the residual stream needs fp32, in which the branch would move twice the bytes.
    """

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if not torch.is_autocast_enabled(device):
            return super().forward(x)
        dtype = torch.get_autocast_dtype(device)
        normed = F.layer_norm(x, self.normalized_shape, eps=self.eps).to(dtype)
        return torch.addcmul(self.bias.to(dtype), normed, self.weight.to(dtype))


def mix(start: Tensor, end: Tensor, *weights: Tensor) -> list[Tensor]:
    """`torch.lerp` by each weight, in `start`'s dtype. A weight has a value for each channel."""
    change = end - start
    return [start.addcmul(change, weight[0].to(start.dtype)) for weight in weights]


def head_dot(a: Tensor, b: Tensor) -> Tensor:
    """[tokens, heads, size] twice -> [tokens, heads, 1], in `a`'s dtype even under autocast."""
    return (a * b.to(a.dtype)).sum(-1, keepdim=True, dtype=a.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """relu(x) squared, which keeps less for the backward pass."""
    if torch.compiler.is_compiling():  # torch 2.11 would compile the function's gradient to zero
        return x.relu().square()
    y: Tensor = _SquaredReLU.apply(x)
    return y


class _SquaredReLU(torch.autograd.Function):
    """Works in place, where autograd's own would allocate the block's widest tensor six times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().square_()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        d_x: Tensor = ctx.saved_tensors[0].relu()
        return torch.addcmul(d_y.new_zeros(()), d_x, d_y, value=2, out=d_x)


class HeadNorm(nn.Module):
    """A group norm with one group a head."""

    def __init__(self, width: int, scale: float, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.full([width], scale))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, heads, head size], in which shape Inductor fuses it with what follows."""
        with torch.autocast(x.device.type, enabled=False):  # on a GPU it would return fp32
            normed = F.layer_norm(x, x.shape[-1:], eps=self.eps)
        return torch.addcmul(per_channel(self.bias, x), normed, per_channel(self.weight, x))


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """The parameter in the shape of one token of `x`, and in its dtype."""
    return parameter.view(x.shape[1:]).to(x.dtype)


def ramp(width: int) -> Tensor:
    """From 0 to almost 1 across the channels."""
    return torch.arange(width, device="cpu") / width


def vector(values: Tensor) -> nn.Parameter:
    """A parameter with a value for each channel, in the shape that BlinkDL's files give it."""
    return nn.Parameter(values.reshape(1, 1, -1).to(torch.get_default_device()))


def orthogonal(rows: int, columns: int, gain: float) -> nn.Parameter:
    """An orthogonal matrix; zeros at a gain of 0."""
    matrix = torch.zeros(rows, columns)
    return nn.Parameter(
        nn.init.orthogonal_(matrix, gain) if gain and not matrix.is_meta else matrix
    )


class Linear(nn.Linear):
    """It has no bias, and decodes faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return cpu_linear.linear(x, self.weight)


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    """With no bias, and `orthogonal` weights."""
    layer = Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = orthogonal(outputs, inputs, gain)
    return layer

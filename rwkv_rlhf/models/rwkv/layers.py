"""Layers and initialisers that all RWKV versions share, including the residual block."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.kernels.cpu import linear as cpu_linear
from rwkv_rlhf.models.rwkv.token_shift import token_shift
from rwkv_rlhf.packing import PackedBatch

Fresh = bool | Tensor
"""Whether the roots of a batch begin a text: one value for all, or a mask of shape [roots]."""


class LayerState(NamedTuple):
    """One RWKV block's recurrent state: the WKV state, and the last input to each mixer.

    As an input it has one row for each root of the batch, and as an output one row for each
    segment.
    """

    att_shift: Tensor
    wkv: Tensor
    ffn_shift: Tensor


class Depth(NamedTuple):
    """A layer's index and the total number of layers, on which its initial weights depend."""

    layer: int
    layers: int

    @property
    def rising(self) -> float:
        """The layer's relative depth, which rises from 0 in the first layer to 1 in the last."""
        return self.layer / max(self.layers - 1, 1)

    @property
    def falling(self) -> float:
        """1 - layer / layers, which falls from 1 in the first layer to almost 0 in the last."""
        return 1 - self.layer / self.layers

    @property
    def norm_scale(self) -> float:
        """The initial weight of the layer's head norm."""
        return float(((self.layer + 1) / self.layers) ** 0.7)


class MatrixMixer(nn.Module):
    """The base of time-mixing layers whose state is a matrix for each head (RWKV-5 and later).

    The initial state may be learned.
    """

    def __init__(self, heads: int, size: int, tuned_state: bool) -> None:
        super().__init__()
        self.head_shape = (heads, size)
        # [heads, value, key], as in BlinkDL's files. State tuning learns a change to it.
        self.time_state = nn.Parameter(torch.zeros(heads, size, size)) if tuned_state else None
        self.time_state_change: nn.Parameter | None = None
        self.changed = True

    def initial_state(self, state: Tensor, fresh: Fresh) -> Tensor:
        """Returns `state`, plus any learned initial state for the roots that begin a text."""
        for learned in (self.time_state, self.time_state_change if self.changed else None):
            if learned is None:
                continue
            if isinstance(fresh, Tensor):
                state = state + learned.mT * fresh[:, None, None, None]
            elif fresh:
                state = state + learned.mT
        return state


class Block(nn.Module):
    """An RWKV block: time mixing and then channel mixing, each on a residual branch."""

    def __init__(self, width: int, att: nn.Module, ffn: nn.Module, first: bool) -> None:
        super().__init__()
        self.ln0 = nn.LayerNorm(width) if first else nn.Identity()
        self.ln1, self.ln2 = BranchNorm(width), BranchNorm(width)
        self.att, self.ffn = att, ffn

    def forward(
        self, x: Tensor, v_first: Tensor | None, batch: PackedBatch, state: LayerState, fresh: Fresh
    ) -> tuple[Tensor, Tensor | None, LayerState]:
        """Runs the block on `x`, [tokens, width], and returns its output, `v_first` and the state.

        `v_first` passes RWKV-7's first-layer values to later layers.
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
    """The LayerNorm at the start of a residual branch. Under autocast it returns half precision.

    Only the residual stream needs fp32. A branch in fp32 would move twice as many bytes.
    """

    def forward(self, x: Tensor) -> Tensor:
        device = x.device.type
        if not torch.is_autocast_enabled(device):
            return super().forward(x)
        dtype = torch.get_autocast_dtype(device)
        normed = F.layer_norm(x, self.normalized_shape, eps=self.eps).to(dtype)
        return torch.addcmul(self.bias.to(dtype), normed, self.weight.to(dtype))


def mix(start: Tensor, end: Tensor, *weights: Tensor) -> list[Tensor]:
    """Returns `torch.lerp(start, end, weight)` for each per-channel weight, in `start`'s dtype."""
    change = end - start
    return [start.addcmul(change, weight[0].to(start.dtype)) for weight in weights]


def head_dot(a: Tensor, b: Tensor) -> Tensor:
    """Computes each head's dot product of two [tokens, heads, size] tensors.

    The result is [tokens, heads, 1], in `a`'s dtype even under autocast.
    """
    return (a * b.to(a.dtype)).sum(-1, keepdim=True, dtype=a.dtype)


def squared_relu(x: Tensor) -> Tensor:
    """Computes relu(x) ** 2, saving fewer tensors for the backward pass than autograd would."""
    if torch.compiler.is_compiling():  # torch 2.11 would compile the function's gradient to zero
        return x.relu().square()
    y: Tensor = _SquaredReLU.apply(x)
    return y


class _SquaredReLU(torch.autograd.Function):
    """Computes relu(x) ** 2 and its gradient with in-place operations.

    Plain autograd would allocate the block's widest tensor six times.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.relu().square_()

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> Tensor:
        d_x: Tensor = ctx.saved_tensors[0].relu()
        return torch.addcmul(d_y.new_zeros(()), d_x, d_y, value=2, out=d_x)


class HeadNorm(nn.Module):
    """A group norm with one group for each head."""

    def __init__(self, width: int, scale: float, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.full([width], scale))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        """Normalises `x`, of shape [tokens, heads, head size], within each head.

        The result keeps that shape, which lets Inductor fuse the norm with the operations after it.
        """
        with torch.autocast(x.device.type, enabled=False):  # on a GPU it would return fp32
            normed = F.layer_norm(x, x.shape[-1:], eps=self.eps)
        return torch.addcmul(per_channel(self.bias, x), normed, per_channel(self.weight, x))


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """Returns the parameter reshaped to `x.shape[1:]` and cast to `x`'s dtype."""
    return parameter.view(x.shape[1:]).to(x.dtype)


def ramp(width: int) -> Tensor:
    """Returns `arange(width) / width`, which rises from 0 to almost 1 across the channels."""
    return torch.arange(width, device="cpu") / width


def vector(values: Tensor) -> nn.Parameter:
    """Wraps per-channel values as a parameter of shape [1, 1, width], as in BlinkDL's files."""
    return nn.Parameter(values.reshape(1, 1, -1).to(torch.get_default_device()))


def orthogonal(rows: int, columns: int, gain: float) -> nn.Parameter:
    """Returns a parameter with orthogonal initialisation, or all zeros if `gain` is 0."""
    matrix = torch.zeros(rows, columns)
    return nn.Parameter(
        nn.init.orthogonal_(matrix, gain) if gain and not matrix.is_meta else matrix
    )


class Linear(nn.Linear):
    """A linear layer without bias, which uses a faster kernel when decoding on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return cpu_linear.linear(x, self.weight)


def linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    """Returns a linear layer with no bias and orthogonal weights, which are zero if `gain` is 0."""
    layer = Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = orthogonal(outputs, inputs, gain)
    return layer

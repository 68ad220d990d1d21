"""What reads the backbone's hidden vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rwkv_rlhf.kernels.cpu.linear import linear

# Logits that exist at a time. A processor is fastest within its cache, and a GPU on large blocks.
_CPU_LOGITS, _GPU_LOGITS = 2**23, 2**26

RowLoss = Callable[[Tensor, slice], Tensor]
"""From the logits of some rows, and which they are, to a loss for each."""


class ScalarHead(nn.Linear):
    """[rows, width] -> [rows, heads], always in fp32: half precision would tie close rewards."""

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__(width, heads, bias=False)
        nn.init.normal_(self.weight, std=1 / math.sqrt(width + 1))

    def forward(self, hidden: Tensor) -> Tensor:
        """[..., width] -> [..., outputs], in fp32 under any precision."""
        return (hidden.float()[..., None, :] * self.weight.float()).sum(-1)


class LanguageHead(nn.Linear):
    """Gives logits; or, a few rows at a time, only the log-probabilities of given tokens."""

    def forward(
        self, hidden: Tensor, targets: Tensor | RowLoss | None = None, entropy: bool = False
    ) -> Any:
        """[rows, width] -> logits, [rows, vocab].

        With `targets`, it returns their log-probabilities and each row's entropy (zero unless
        asked for), both [rows] in fp32, and the logits never exist whole. With a function in
        their place, it returns that function's losses, [rows], in the same way.
        """
        if targets is None:
            return linear(hidden, self.weight)
        device = hidden.device.type
        mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else self.weight.dtype
        with torch.autocast(device, enabled=False):
            if not isinstance(targets, Tensor):
                return _InChunks.apply(hidden.to(dtype), self.weight, _AnyLoss(targets))[0]
            return _InChunks.apply(hidden.to(dtype), self.weight, _LogProbs(targets, entropy))


class _LogProbs(NamedTuple):
    """Gives each row's log-probability of its target, and its entropy."""

    targets: Tensor
    with_entropy: bool

    def values(self, logits: Tensor, rows: slice) -> tuple[Tensor, ...]:
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        chosen = log_probs.gather(1, self.targets[rows, None])[:, 0]
        if not self.with_entropy:
            return chosen, torch.zeros_like(chosen)
        return chosen, -log_probs.exp().mul_(log_probs).sum(-1)

    def gradient(self, logits: Tensor, rows: slice, outputs: Any, d_outputs: Any) -> Tensor:
        """It is written by hand, since autograd would keep several more copies of the logits."""
        (_, entropy), (d_chosen, d_entropy) = outputs, d_outputs
        d_chosen = (torch.zeros_like(entropy) if d_chosen is None else d_chosen)[rows, None]
        if d_entropy is None:
            d_logits = logits.softmax(-1, dtype=torch.float32).mul_(-d_chosen)
        else:
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            spread = (log_probs + entropy[rows, None]).mul_(-d_entropy[rows, None])
            d_logits = spread.sub_(d_chosen).mul_(log_probs.exp_())
        return d_logits.scatter_add_(1, self.targets[rows, None], d_chosen)


class _AnyLoss(NamedTuple):
    """Gives any function of the logits, which autograd differentiates."""

    loss: RowLoss

    def values(self, logits: Tensor, rows: slice) -> tuple[Tensor, ...]:
        return (self.loss(logits, rows),)

    @torch.enable_grad()
    def gradient(self, logits: Tensor, rows: slice, outputs: Any, d_outputs: Any) -> Tensor:
        losses = self.loss(logits.requires_grad_(), rows)
        return torch.autograd.grad(losses, logits, d_outputs[0][rows])[0]


class _InChunks(torch.autograd.Function):
    """Computes the logits of a few rows at a time, and again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, reduction: _LogProbs | _AnyLoss) -> Any:
        matrix, ctx.reduction = weight.to(hidden.dtype), reduction
        parts = [reduction.values(linear(hidden[x], matrix), x) for x in _chunks(hidden, matrix)]
        outputs = tuple(map(torch.cat, zip(*parts, strict=True)))
        ctx.save_for_backward(hidden, weight, *outputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor | None) -> Any:
        hidden, weight, *outputs = ctx.saved_tensors
        matrix, d_hidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        for rows in _chunks(hidden, matrix):
            logits = linear(hidden[rows], matrix)
            d_logits = ctx.reduction.gradient(logits, rows, outputs, d_outputs).to(hidden.dtype)
            d_hidden[rows] = d_logits @ matrix
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
        return d_hidden, d_weight, None


def rows_per_chunk(vocab_size: int, on_cpu: bool) -> int:
    """How many tokens' logits exist at a time."""
    return max((_CPU_LOGITS if on_cpu else _GPU_LOGITS) // vocab_size, 1)


def _chunks(hidden: Tensor, matrix: Tensor) -> list[slice]:
    rows = rows_per_chunk(len(matrix), hidden.is_cpu)
    return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]

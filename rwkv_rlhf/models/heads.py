"""What reads the backbone's hidden vectors."""

import math
from collections.abc import Callable
from typing import Any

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
                return _RowLosses.apply(hidden.to(dtype), self.weight, targets)
            return _LogProbs.apply(hidden.to(dtype), self.weight, targets, entropy)


class _LogProbs(torch.autograd.Function):
    """Works on a few rows at a time, and computes their logits again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        chosen, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        matrix = weight.to(hidden.dtype)
        for rows in _chunks(hidden, matrix):
            log_probs = linear(hidden[rows], matrix).log_softmax(-1, dtype=torch.float32)
            chosen[rows] = log_probs.gather(1, targets[rows, None])[:, 0]
            if with_entropy:
                entropy[rows] = -log_probs.exp().mul_(log_probs).sum(-1)
        ctx.save_for_backward(hidden, weight, targets, entropy)
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, d_chosen: Tensor | None, d_entropy: Tensor | None) -> Any:
        hidden, weight, targets, entropy = ctx.saved_tensors
        d_chosen = torch.zeros_like(entropy) if d_chosen is None else d_chosen
        matrix, d_hidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        for rows in _chunks(hidden, matrix):
            logits, pull = linear(hidden[rows], matrix), d_chosen[rows, None]
            if d_entropy is None:
                d_logits = logits.softmax(-1, dtype=torch.float32).mul_(-pull)
            else:
                log_probs = logits.log_softmax(-1, dtype=torch.float32)
                spread = (log_probs + entropy[rows, None]).mul_(-d_entropy[rows, None])
                d_logits = spread.sub_(pull).mul_(log_probs.exp_())
            d_logits = d_logits.scatter_add_(1, targets[rows, None], pull).to(hidden.dtype)
            d_hidden[rows] = d_logits @ matrix
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
        return d_hidden, d_weight, None, None


class _RowLosses(torch.autograd.Function):
    """As `_LogProbs`, for any function of the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, row_loss: RowLoss) -> Tensor:
        matrix, ctx.row_loss = weight.to(hidden.dtype), row_loss
        ctx.save_for_backward(hidden, weight)
        chunks = _chunks(hidden, matrix)
        return torch.cat([row_loss(linear(hidden[rows], matrix), rows) for rows in chunks])

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> Any:
        hidden, weight = ctx.saved_tensors
        matrix, d_hidden = weight.to(hidden.dtype), torch.empty_like(hidden)
        d_weight = torch.zeros_like(weight, dtype=torch.float32) if weight.requires_grad else None
        for rows in _chunks(hidden, matrix):
            logits = linear(hidden[rows], matrix).requires_grad_()
            with torch.enable_grad():
                (d_logits,) = torch.autograd.grad(
                    ctx.row_loss(logits, rows), logits, d_losses[rows]
                )
            d_hidden[rows] = d_logits @ matrix
            if d_weight is not None:
                d_weight += d_logits.T @ hidden[rows]
        return d_hidden, d_weight, None


def rows_per_chunk(vocab_size: int, on_cpu: bool) -> int:
    """How many tokens' logits exist at a time."""
    return max((_CPU_LOGITS if on_cpu else _GPU_LOGITS) // vocab_size, 1)


def _chunks(hidden: Tensor, matrix: Tensor) -> list[slice]:
    rows = rows_per_chunk(len(matrix), hidden.is_cpu)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]

"""The output layers that turn hidden states into logits, log-probabilities or scalar scores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rwkv_rlhf.kernels.cpu.linear import linear

# The number of logits in one chunk. A CPU is fastest within its cache, and a GPU on large chunks.
_CPU_LOGITS, _GPU_LOGITS = 2**23, 2**26

RowLoss = Callable[[Tensor, slice], Tensor]
"""Maps a chunk of logits, and the slice of rows that the chunk covers, to a loss for each row."""


class ScalarHead(nn.Linear):
    """A linear head that maps hidden states to one or more scalars, such as rewards or values.

    It always computes in fp32, because half precision would round close rewards to the same number.
    """

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__(width, heads, bias=False)
        nn.init.normal_(self.weight, std=1 / math.sqrt(width + 1))

    def forward(self, hidden: Tensor) -> Tensor:
        """Maps [..., width] to [..., heads], in fp32 even under autocast."""
        return (hidden.float()[..., None, :] * self.weight.float()).sum(-1)


class LanguageHead(nn.Linear):
    """The output layer over the vocabulary.

    It returns logits, or computes log-probabilities or losses in chunks without holding all logits
    in memory.
    """

    def forward(
        self, hidden: Tensor, targets: Tensor | RowLoss | None = None, entropy: bool = False
    ) -> Any:
        """Maps hidden states, [rows, width], to logits, [rows, vocab], or to values for `targets`.

        If `targets` holds token ids, returns their log-probabilities and each row's entropy, both
        [rows] in fp32. The entropy is zero unless `entropy` is true. If `targets` is a loss
        function, returns its losses, [rows]. In both cases only one chunk of logits is in memory at
        a time.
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
    """Reduces a chunk of logits to each row's target log-probability and entropy."""

    targets: Tensor
    with_entropy: bool

    def values(self, logits: Tensor, rows: slice) -> tuple[Tensor, ...]:
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        chosen = log_probs.gather(1, self.targets[rows, None])[:, 0]
        if not self.with_entropy:
            return chosen, torch.zeros_like(chosen)
        return chosen, -log_probs.exp().mul_(log_probs).sum(-1)

    def gradient(self, logits: Tensor, rows: slice, outputs: Any, d_outputs: Any) -> Tensor:
        """Returns the gradient with respect to a chunk of logits.

        It is derived by hand, since autograd would keep several more copies of the logits.
        """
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
    """Reduces a chunk of logits with an arbitrary loss function, which autograd differentiates."""

    loss: RowLoss

    def values(self, logits: Tensor, rows: slice) -> tuple[Tensor, ...]:
        return (self.loss(logits, rows),)

    @torch.enable_grad()
    def gradient(self, logits: Tensor, rows: slice, outputs: Any, d_outputs: Any) -> Tensor:
        losses = self.loss(logits.requires_grad_(), rows)
        return torch.autograd.grad(losses, logits, d_outputs[0][rows])[0]


class _InChunks(torch.autograd.Function):
    """Computes and reduces logits chunk by chunk, and recomputes them in the backward pass."""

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
    """Returns the number of tokens whose logits the language head computes at a time."""
    return max((_CPU_LOGITS if on_cpu else _GPU_LOGITS) // vocab_size, 1)


def _chunks(hidden: Tensor, matrix: Tensor) -> list[slice]:
    rows = rows_per_chunk(len(matrix), hidden.is_cpu)
    return [slice(start, start + rows) for start in range(0, max(len(hidden), 1), rows)]

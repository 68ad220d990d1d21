"""Samples the next token, with fixed shapes and without synchronising with the device."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rwkv_rlhf.options.generation import InferenceSamplingOptions

_BLOCK = 256  # tokens


def sample_token(
    logits: Tensor,
    uniforms: Tensor,
    options: InferenceSamplingOptions,
    counts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Samples one token for each row of logits, and returns the tokens and log-probabilities.

    `logits` is [rows, vocab], and `uniforms` is [rows] of random numbers in [0, 1). `counts`,
    [rows, vocab], holds how often each token has occurred, for the penalties, and is updated in
    place. The log-probabilities use the temperature, but not top-p, top-k or the penalties.
    """
    temperature, vocab_size = options.temperature or 1, logits.shape[1]
    weights = probs = (logits.float() / temperature).softmax(-1)
    if counts is not None:
        penalty = options.presence_penalty * (counts > 0) + options.frequency_penalty * counts
        weights = ((logits.float() - penalty) / temperature).softmax(-1)
    if not options.temperature:
        tokens = weights.argmax(-1, keepdim=True)
    elif options.top_p < 1 or options.top_k:
        weights, order = weights.topk(min(options.top_k or vocab_size, vocab_size))
        is_kept = weights.cumsum(-1) - weights < options.top_p * weights.sum(-1, keepdim=True)
        tokens = order.gather(1, _inverse_cdf(weights.where(is_kept, 0), 1 - uniforms[:, None]))
    else:
        tokens = _inverse_cdf(weights, 1 - uniforms[:, None])
    if counts is not None:
        counts.mul_(options.penalty_decay).scatter_add_(1, tokens, torch.ones_like(counts[:, :1]))
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def count_tokens(tokens: Sequence[int], vocab_size: int, decay: float) -> Tensor:
    """Returns the decayed counts, [vocab], that `sample_token` would hold after these tokens."""
    weights = decay ** torch.arange(len(tokens), dtype=torch.float32).flip(0)
    return torch.zeros(vocab_size).index_add_(0, torch.tensor(tokens, dtype=torch.int64), weights)


class RandomStream:
    """One sequence's uniform random numbers, one per token, which depend only on its seed."""

    def __init__(self, seed: Sequence[int], position: int) -> None:
        self._bits = np.random.PCG64(seed)
        self._bits.advance(position)

    def draw(self, count: int) -> NDArray[np.float32]:
        """Returns the next `count` uniform random numbers in [0, 1)."""
        return ((self._bits.random_raw(count) >> 40) / 2**24).astype(np.float32)


def _inverse_cdf(weights: Tensor, fractions: Tensor) -> Tensor:
    """Returns the index at which each row's cumulative weight reaches a fraction of its total.

    `weights` is [rows, n], `fractions` is [rows, 1] in (0, 1], and the result is [rows, 1].
    Sampling this way is many times faster than `torch.multinomial`, and no row's result depends on
    the other rows.
    """
    if weights.shape[1] % _BLOCK or weights.shape[1] == _BLOCK:
        return _search(weights, fractions)[0]
    # A cumulative sum is sequential, so find the block first and then search within it.
    blocks = weights.unflatten(1, (-1, _BLOCK))
    block, fractions = _search(blocks.sum(-1), fractions)
    within = blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK))[:, 0]
    return block * _BLOCK + _search(within, fractions)[0]


def _search(weights: Tensor, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the index at which each row's cumulative weight reaches a fraction of its total.

    It also returns how far into that entry the point falls, in (0, 1]. An entry of zero weight is
    never chosen.
    """
    ends = weights.cumsum(-1)
    target = fractions * ends[:, -1:]
    found = torch.searchsorted(ends, target).clamp(max=weights.shape[1] - 1)  # weights may be NaN
    within = 1 - (ends.gather(1, found) - target) / weights.gather(1, found)
    return found, within.clamp(2**-24, 1)

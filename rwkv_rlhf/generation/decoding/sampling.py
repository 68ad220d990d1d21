"""Samples the next token, with fixed shapes and without synchronising with the device."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rwkv_rlhf.options.generation import InferenceSamplingOptions

_BLOCK = 256  # tokens
_MIN_TEMPERATURE = 1e-20  # dividing logits by less could overflow
# A token is ranked by how far its logit lies below the largest, as a number of two digits. That
# resolves 8e-6, up to a distance at which a token is too unlikely ever to be drawn.
_DIGIT_BITS, _MAX_DISTANCE = 11, 32
_WHOLE_PROBABILITY = 2**30  # sums of integers do not depend on the order of a GPU's additions


class SlotSettings(NamedTuple):
    """The sampling settings of several sequences. Each is a tensor of shape [rows, 1]."""

    temperature: Tensor  # 1 where decoding is greedy
    is_greedy: Tensor
    top_p: Tensor
    top_k: Tensor  # 0 for no limit
    presence_penalty: Tensor
    frequency_penalty: Tensor
    penalty_decay: Tensor

    @classmethod
    def from_table(cls, table: Tensor) -> "SlotSettings":
        """Returns views of the columns of a table that `settings_table` made."""
        return cls(*table.split(1, dim=1))


def settings_table(options: Sequence[InferenceSamplingOptions]) -> Tensor:
    """Returns a table on the host, with a row for each sequence and the columns of SlotSettings."""
    rows = [
        (
            max(each.temperature or 1, _MIN_TEMPERATURE),
            each.temperature == 0,
            each.top_p,
            min(each.top_k or 0, 2**24),
            each.presence_penalty,
            each.frequency_penalty,
            each.penalty_decay,
        )
        for each in options
    ]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


class Features(NamedTuple):
    """The optional parts of sampling that a step runs. None changes a row that does not use it."""

    greedy: bool = False
    filters: bool = False
    penalties: bool = False

    @classmethod
    def needed_by(cls, options: Sequence[InferenceSamplingOptions]) -> "Features":
        """Returns the parts that at least one of the options uses."""
        return cls(
            any(each.temperature == 0 for each in options),
            any(each.temperature and (each.top_p < 1 or each.top_k) for each in options),
            any(each.has_penalties for each in options),
        )


ALL_FEATURES = Features(True, True, True)


def keep_likeliest(probs: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Returns `probs`, [rows, vocab], with zeros for the tokens that top-k and then top-p remove.

    It finds each cut-off from two histograms, and sorts nothing. Tokens that tie at a cut-off are
    all kept. `top_k` and `top_p` are [rows]: when compiled for any size, an input's axis of size 1
    would not broadcast.
    """
    top_k, top_p = top_k[:, None], top_p[:, None]
    ranks = 2 ** (2 * _DIGIT_BITS)
    distance = (probs.amax(-1, keepdim=True) / probs).log().clamp(max=_MAX_DISTANCE)
    # The second clamp keeps the index of a NaN in range.
    rank = (distance * (ranks / _MAX_DISTANCE)).int().clamp(0, ranks - 1)
    in_top_k = (top_k == 0) | (rank <= _rank_that_reaches(rank, torch.ones_like(rank), top_k.int()))
    mass = (probs * _WHOLE_PROBABILITY).round().int().where(in_top_k, 0)
    wanted = (top_p * mass.sum(-1, keepdim=True)).int().clamp(min=1)
    in_top_p = (top_p == 1) | (rank <= _rank_that_reaches(rank, mass, wanted))
    return probs.where(in_top_k & in_top_p, 0)


def sample_token(
    logits: Tensor,
    uniforms: Tensor,
    settings: SlotSettings,
    features: Features,
    counts: Tensor | None = None,
    keep: Callable[[Tensor, Tensor, Tensor], Tensor] = keep_likeliest,
) -> tuple[Tensor, Tensor]:
    """Samples one token for each row of logits, and returns the tokens and log-probabilities.

    `logits` is [rows, vocab], and `uniforms` is [rows] of random numbers in [0, 1). `counts`,
    [rows, vocab], holds how often each token has occurred, for the penalties, and is updated in
    place. `keep` may be a compiled `keep_likeliest`. The log-probabilities use the temperature, but
    not top-p, top-k or the penalties.
    """
    logits = logits.float()
    weights = probs = (logits / settings.temperature).softmax(-1)
    if counts is not None:
        penalty = settings.presence_penalty * (counts > 0) + settings.frequency_penalty * counts
        weights = ((logits - penalty) / settings.temperature).softmax(-1)
    if features.filters:
        weights = keep(
            weights, settings.top_k.flatten().contiguous(), settings.top_p.flatten().contiguous()
        )
    tokens = _inverse_cdf(weights, 1 - uniforms[:, None])
    if features.greedy:
        tokens = tokens.where(settings.is_greedy == 0, weights.argmax(-1, keepdim=True))
    if counts is not None:
        counts.mul_(settings.penalty_decay).scatter_add_(1, tokens, torch.ones_like(counts[:, :1]))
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


def _rank_that_reaches(rank: Tensor, amounts: Tensor, wanted: Tensor) -> Tensor:
    """Returns the lowest rank up to which each row's amounts add up to `wanted`, as [rows, 1].

    The first histogram finds that rank's high digit, and the second its low digit.
    """

    def search(digits: Tensor, amounts: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        bins = amounts.new_zeros(len(amounts), 2**_DIGIT_BITS)
        bins = bins.scatter_add(1, digits.long(), amounts)
        falls_short = bins.cumsum(-1) < wanted
        still_wanted = wanted - bins.where(falls_short, 0).sum(-1, keepdim=True)
        return falls_short.sum(-1, keepdim=True, dtype=torch.int32), still_wanted

    high_digits, low_digits = rank >> _DIGIT_BITS, rank & (2**_DIGIT_BITS - 1)
    high, wanted = search(high_digits, amounts, wanted)
    low, _ = search(low_digits, amounts.where(high_digits == high, 0), wanted)
    return (high << _DIGIT_BITS) + low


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

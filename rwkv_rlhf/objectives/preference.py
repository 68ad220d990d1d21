"""Losses and metrics for training reward models on comparisons between responses."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.arguments import checked


def bradley_terry_loss(
    preferred: Tensor,
    alternate: Tensor,
    margin: Tensor | float = 0.0,
    centering: float = 0.0,
    probability: Tensor | float = 1.0,
) -> Tensor:
    """Computes the Bradley-Terry loss of each pair of rewards, in fp32, of shape [pairs].

    `probability` is a soft label: the probability that the preferred side is really better, with
    0.5 for a tie. `centering` adds centering * (preferred + alternate)^2.
    """
    preferred, alternate = preferred.float(), alternate.float()
    difference = preferred - alternate - margin
    loss = -F.logsigmoid(difference) + (1 - probability) * difference
    return loss + centering * (preferred + alternate).square() if centering else loss


def plackett_luce_loss(rewards: Tensor) -> Tensor:
    """Computes the Plackett-Luce loss of a ranking: [responses, ...] -> [...].

    `rewards` is ordered best first. The loss is the mean cross-entropy of choosing each response
    from among itself and those ranked below it.
    """
    left = rewards.float().flip(0).logcumsumexp(0).flip(0)
    return (left - rewards)[:-1].mean(0)


def fit_temperature(margins: Tensor, probability: Tensor, weights: Tensor) -> float:
    """Returns the T for which sigmoid(margin / T) predicts the labels best, within [0.01, 100].

    All arguments are [pairs]. `probability` is each pair's soft label, and `weights` sum to the
    number of records. As in Platt scaling, the labels are smoothed by one record for each side, so
    a few pairs that are all ranked correctly do not make the model certain.
    """
    margins, count = margins.double(), float(weights.sum())
    targets = (count * probability.double() + 1) / (count + 2)
    if not (margins.any() and margins.isfinite().all()):
        return 1.0
    low, high = 0.01, 100.0
    for _ in range(40):  # the cross-entropy is convex in 1 / T, so bisect on its slope
        middle = math.sqrt(low * high)
        is_overconfident = (weights * margins * ((margins / middle).sigmoid() - targets)).sum() > 0
        low, high = (middle, high) if is_overconfident else (low, middle)
    return middle


def correlation(x: Tensor, y: Tensor) -> Tensor:
    """Computes the Pearson correlation of `x` and `y`, or 0 if either is constant."""
    x, y = x - x.mean(), y - y.mean()
    return (x * y).sum() * torch.rsqrt(x.square().sum() * y.square().sum() + 1e-12)


def reduce_ensemble(members: Tensor, kind: str) -> Tensor:
    """Combines an ensemble's rewards into one: [..., members] -> [...].

    `kind` is `min`, `mean`, or `mean_less_spread`, which is mean - std.
    """
    if kind == "min":
        return members.amin(-1)
    return members.mean(-1) - (kind == "mean_less_spread") * members.std(-1, correction=0)


def best_of_n_weights(pool: int, n: int) -> Tensor:
    """Returns each sample's probability of being the best of `n` drawn without replacement.

    The result has shape [pool], with the samples sorted from worst to best.
    """
    return torch.tensor([math.comb(i, n - 1) / math.comb(pool, n) for i in range(pool)])


@checked
def loss_function(
    preferred: Tensor,
    alternate: Tensor,
    margin: Tensor | float | int = 0.0,
    centering: float | int = 0.0,
) -> Tensor:
    """Returns the mean of -log sigmoid(preferred - alternate - margin) over pairs of rewards.

    This loss does not change if a constant is added to all rewards. `centering` adds centering *
    (preferred + alternate)^2, which keeps the rewards near zero.
    """
    if preferred.shape != alternate.shape or not preferred.numel():
        raise UserError(
            "preferred and alternate must have one shape, with at least one pair, and have "
            f"{list(preferred.shape)} and {list(alternate.shape)}."
        )
    if isinstance(margin, Tensor) and margin.numel() != 1 and margin.shape != preferred.shape:
        raise UserError(
            f"margin must be one number or {list(preferred.shape)}, and is {list(margin.shape)}."
        )
    return bradley_terry_loss(preferred, alternate, margin, centering).mean()


def pairwise_accuracy(preferred: Tensor, alternate: Tensor) -> Tensor:
    """Returns 1 for each pair whose preferred side scores higher, 0 if lower, and 0.5 for a tie."""
    return ((preferred > alternate).float() + (preferred >= alternate).float()) / 2


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """Measures how much an ensemble's members disagree about which response of a pair is better.

    Both rewards are [pairs, members], and the result is [pairs]. With p = sigmoid(first - second),
    it is entropy(mean p) - mean entropy(p). It is 0 if all members give the same p, and ln 2 if
    half are certain of each side.
    """

    def entropy(chance: Tensor) -> Tensor:
        return torch.special.entr(chance) + torch.special.entr(1 - chance)  # type: ignore[no-any-return]

    chances = (first - second).sigmoid()
    return entropy(chances.mean(-1)) - entropy(chances).mean(-1)

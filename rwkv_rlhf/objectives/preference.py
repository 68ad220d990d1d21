"""Learning rewards from comparisons."""

import math

import torch
from beartype import beartype
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.errors import UserError


def bradley_terry_loss(
    preferred: Tensor,
    alternate: Tensor,
    margin: Tensor | float = 0.0,
    centering: float = 0.0,
    probability: Tensor | float = 1.0,
) -> Tensor:
    """[pairs], [pairs] -> [pairs]: the Bradley-Terry loss, in fp32.

    `probability` is that of the preferred side really winning: a half is a tie.
    """
    preferred, alternate = preferred.float(), alternate.float()
    difference = preferred - alternate - margin
    loss = -F.logsigmoid(difference) + (1 - probability) * difference
    return loss + centering * (preferred + alternate).square() if centering else loss


def plackett_luce_loss(rewards: Tensor) -> Tensor:
    """[responses, ...], best first -> [...]: the mean loss of picking each among those left."""
    left = rewards.float().flip(0).logcumsumexp(0).flip(0)
    return (left - rewards)[:-1].mean(0)


def correlation(x: Tensor, y: Tensor) -> Tensor:
    """Pearson's, and 0 where either is constant."""
    x, y = x - x.mean(), y - y.mean()
    return (x * y).sum() * torch.rsqrt(x.square().sum() * y.square().sum() + 1e-12)


def reduce_ensemble(members: Tensor, kind: str) -> Tensor:
    """[..., members] -> [...]: an ensemble's min, mean_less_spread or mean."""
    if kind == "min":
        return members.amin(-1)
    return members.mean(-1) - (kind == "mean_less_spread") * members.std(-1, correction=0)


def best_of_n_weights(pool: int, n: int) -> Tensor:
    """[pool]: the chance of each rank, from the worst, to be the best of n drawn from the pool."""
    return torch.tensor([math.comb(i, n - 1) / math.comb(pool, n) for i in range(pool)])


@beartype
def loss_function(
    preferred: Tensor,
    alternate: Tensor,
    margin: Tensor | float | int = 0.0,
    centering: float | int = 0.0,
) -> Tensor:
    """The mean of -log sigmoid(preferred - alternate - margin) over the pairs.

    The loss alone leaves the level of the rewards free. `centering` weighs the square of each
    pair's sum, which holds it near zero.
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
    """[pairs]: 1 where the preferred side scores higher, 0 where lower, and a half for a tie."""
    return ((preferred > alternate).float() + (preferred >= alternate).float()) / 2


def disagreement(first: Tensor, second: Tensor) -> Tensor:
    """[pairs, members] twice -> [pairs]: the entropy of the mean vote, less the mean entropy.

    It is 0 where all members are equally unsure, and ln 2 where half are sure of each side.
    """

    def entropy(chance: Tensor) -> Tensor:
        return torch.special.entr(chance) + torch.special.entr(1 - chance)  # type: ignore[no-any-return]

    chances = (first - second).sigmoid()
    return entropy(chances.mean(-1)) - entropy(chances).mean(-1)

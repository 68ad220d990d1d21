"""PPO (Schulman et al., 2017) on replies, as Ziegler et al. (2019) apply it.

Tensors over a rollout are [..., time], and their mask is true for the tokens that the policy
sampled. The mask may have gaps, such as tool results. The loss functions take tensors of shape
[tokens], and return a value for each token.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class ClippedLoss(NamedTuple):
    """Each token's loss, and whether that token was clipped. Both have shape [tokens]."""

    loss: Tensor
    clipped: Tensor  # true where the clip has cut the gradient


def token_rewards(scores: Tensor, log_ratio: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Computes per-token rewards: -kl_coef * log_ratio, plus the score at a reply's last token."""
    paid = torch.where(_is_last(mask), scores[..., None], 0)
    return torch.where(mask, paid - kl_coef * log_ratio, 0)


def pay_early(rewards: Tensor, step_rewards: Tensor, mask: Tensor) -> Tensor:
    """Moves step rewards from each reply's last token to the tokens that earned them.

    Each reply's total reward is unchanged. All tensors are [..., time].
    """
    moved = torch.where(mask, step_rewards, 0)
    return rewards + moved - torch.where(_is_last(mask), moved.sum(-1, keepdim=True), 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Computes advantages by generalised advantage estimation (GAE), of shape [..., time].

    `values` holds the value of the state before each token, and the value after the last token is
    0. Tokens outside the mask are skipped, so a gap adds no discounting.
    """
    counted_first = mask.argsort(dim=-1, descending=True, stable=True)
    rewards, values, mask = (tensor.gather(-1, counted_first) for tensor in (rewards, values, mask))
    values = torch.where(mask, values, 0)
    advantages = torch.where(mask, rewards + gamma * F.pad(values[..., 1:], (0, 1)) - values, 0)
    for t in reversed(range(mask.shape[-1] - 1)):
        advantages[..., t].add_(advantages[..., t + 1], alpha=gamma * lam)
    return torch.empty_like(advantages).scatter_(-1, counted_first, advantages)


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    """Normalises `x` to mean 0 and std 1 over the tokens in the mask, and sets the rest to 0."""
    if not mask.any():
        return torch.zeros_like(x)
    variance, mean = torch.var_mean(x[mask], correction=0)
    return torch.where(mask, (x - mean) * torch.rsqrt(variance + 1e-8), 0)


def policy_loss(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> ClippedLoss:
    """Computes PPO's clipped surrogate loss for each token.

    `ratio` is the new probability / the old probability, and is clipped to
    [1 - clip_low, 1 + clip_high].
    """
    return _worse(-advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> ClippedLoss:
    """Computes PPO's clipped value loss for each token.

    It is half the larger of two squared errors: that of `values`, and that of `values` clipped to
    [old - clip, old + clip].
    """
    held = values.clamp(old - clip, old + clip)
    return _worse((values - returns).square() / 2, (held - returns).square() / 2)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """Computes 1 - Var(returns - values) / Var(returns).

    It is 1 for a perfect critic, and 0 for a constant one.
    """
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-12)


def adapt_kl_coef(coef: float, kl: float, target: float, horizon_fraction: float) -> float:
    """Returns the next KL coefficient, by the adaptive controller of Ziegler et al. (2019).

    The coefficient rises if `kl` is above `target` and falls if it is below, by at most 20% per
    horizon. `horizon_fraction` is the fraction of the horizon that this step covers.
    """
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(horizon_fraction, 1))


def _is_last(mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))


def _worse(free: Tensor, held: Tensor) -> ClippedLoss:
    clipped = held > free
    return ClippedLoss(torch.where(clipped, held, free), clipped)

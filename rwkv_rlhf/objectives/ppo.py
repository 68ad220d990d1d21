"""PPO (Schulman et al., 2017) on replies, as Ziegler et al. (2019) apply it.

Tensors over a rollout are [..., time], and their mask is true for the tokens that the policy
sampled. It may have holes. The losses take flat tokens, and return a value for each.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class ClippedLoss(NamedTuple):
    """Each is [tokens]."""

    loss: Tensor
    clipped: Tensor  # true where the clip has cut the gradient


def token_rewards(scores: Tensor, log_ratio: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Charges each token its KL from the reference model, and pays the score at the last."""
    paid = torch.where(_is_last(mask), scores[..., None], 0)
    return torch.where(mask, paid - kl_coef * log_ratio, 0)


def pay_early(rewards: Tensor, step_rewards: Tensor, mask: Tensor) -> Tensor:
    """Moves `step_rewards` from the last token to their own, which leaves each reply's sum."""
    moved = torch.where(mask, step_rewards, 0)
    return rewards + moved - torch.where(_is_last(mask), moved.sum(-1, keepdim=True), 0)


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation. A hole in the mask takes no time, and is not discounted.

    `values` are those of the state before each token; after the last it is 0.
    """
    counted_first = mask.argsort(dim=-1, descending=True, stable=True)
    rewards, values, mask = (tensor.gather(-1, counted_first) for tensor in (rewards, values, mask))
    values = torch.where(mask, values, 0)
    advantages = torch.where(mask, rewards + gamma * F.pad(values[..., 1:], (0, 1)) - values, 0)
    for t in reversed(range(mask.shape[-1] - 1)):
        advantages[..., t].add_(advantages[..., t + 1], alpha=gamma * lam)
    return torch.empty_like(advantages).scatter_(-1, counted_first, advantages)


def whiten(x: Tensor, mask: Tensor) -> Tensor:
    """To mean 0 and standard deviation 1 over the tokens in the mask, and 0 elsewhere."""
    if not mask.any():
        return torch.zeros_like(x)
    variance, mean = torch.var_mean(x[mask], correction=0)
    return torch.where(mask, (x - mean) * torch.rsqrt(variance + 1e-8), 0)


def policy_loss(
    ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> ClippedLoss:
    """[tokens]: the clipped surrogate objective, negated. `ratio` is of new to old probability."""
    return _worse(-advantages * ratio, -advantages * ratio.clamp(1 - clip_low, 1 + clip_high))


def value_loss(values: Tensor, old: Tensor, returns: Tensor, clip: float) -> ClippedLoss:
    """[tokens]: half the squared error, with values clipped around the old ones."""
    held = values.clamp(old - clip, old + clip)
    return _worse((values - returns).square() / 2, (held - returns).square() / 2)


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """1 for a perfect critic, and 0 for a constant one."""
    return 1 - (returns - values).var(correction=0) / returns.var(correction=0).clamp(min=1e-12)


def adapt_kl_coef(coef: float, kl: float, target: float, horizon_fraction: float) -> float:
    """Ziegler et al.'s controller: it moves by at most a fifth over one horizon."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(horizon_fraction, 1))


def _is_last(mask: Tensor) -> Tensor:
    return mask & (mask.cumsum(-1) == mask.sum(-1, keepdim=True))


def _worse(free: Tensor, held: Tensor) -> ClippedLoss:
    clipped = held > free
    return ClippedLoss(torch.where(clipped, held, free), clipped)

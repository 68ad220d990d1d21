"""Advantages with no critic: GRPO (Shao et al., 2024), RLOO (Ahmadian et al., 2024) and
REINFORCE++ (Hu, 2025).

Scores are [prompts, samples]. NaN is a reply that has none: it is in no baseline, and gets 0.
"""

from typing import Literal

import torch
from torch import Tensor

from rwkv_rlhf.objectives.ppo import token_rewards, whiten

AdvantageScale = Literal["group", "batch", "none"]


def is_flat(scores: Tensor) -> Tensor:
    """[..., samples] -> [...]: whether no two scores differ."""
    return scores.nan_to_num(-torch.inf).amax(-1) <= scores.nan_to_num(torch.inf).amin(-1)


def group_advantages(scores: Tensor, scale: AdvantageScale = "group") -> Tensor:
    """The score less its prompt's mean, over the standard deviation of the group or the batch."""
    return _scaled(_centered(scores), scores, scale)


def leave_one_out_advantages(scores: Tensor, scale: AdvantageScale = "none") -> Tensor:
    """The score less the mean of the prompt's other replies."""
    count = _count(scores)
    return _scaled(_centered(scores) * count / (count - 1).clamp(min=1), scores, scale)


def reinforce_pp_advantages(
    scores: Tensor, log_ratio: Tensor, mask: Tensor, kl_coef: float
) -> Tensor:
    """[prompts, samples, time]: the score less the KL from each token on, whitened."""
    mask = mask & ~scores.isnan()[..., None]
    returns = token_rewards(scores, log_ratio, mask, kl_coef).flip(-1).cumsum(-1).flip(-1)
    if is_flat(returns.masked_fill(~mask, torch.nan).flatten()):
        return torch.zeros_like(returns)
    return whiten(returns, mask)


def kl_penalty(log_probs: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """For each token. The estimate is weighed by the ratio, which unbiases its gradient."""
    gap = reference - log_probs
    return (gap.expm1() - gap) * (log_probs - old).exp()


def _count(scores: Tensor) -> Tensor:
    return (~scores.isnan()).sum(-1, keepdim=True)


def _centered(scores: Tensor) -> Tensor:
    """Exactly 0 in a flat group, where the mean's rounding would else be scaled up."""
    centered = (scores - scores.nanmean(-1, keepdim=True)).nan_to_num(0)
    return centered.masked_fill(is_flat(scores)[..., None], 0)


def _scaled(advantages: Tensor, scores: Tensor, scale: AdvantageScale) -> Tensor:
    if scale == "none":
        return advantages
    pool = scores if scale == "group" else scores.reshape(1, -1)
    variance = _centered(pool).square().sum(-1, keepdim=True) / (_count(pool) - 1).clamp(min=1)
    return advantages / (variance.sqrt() + 1e-4)

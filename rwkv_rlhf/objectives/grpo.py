"""Advantages with no critic: GRPO (Shao et al., 2024), RLOO (Ahmadian et al., 2024) and
REINFORCE++ (Hu, 2025).

Scores have shape [prompts, samples]. NaN marks a reply without a score, which is left out of every
baseline and gets an advantage of 0.
"""

from typing import Literal

import torch
from torch import Tensor

from rwkv_rlhf.objectives.ppo import token_rewards, whiten

AdvantageScale = Literal["group", "batch", "none"]


def is_flat(scores: Tensor) -> Tensor:
    """Returns whether all scores in each group are equal, ignoring NaN: [..., samples] -> [...]."""
    return scores.nan_to_num(-torch.inf).amax(-1) <= scores.nan_to_num(torch.inf).amin(-1)


def group_advantages(scores: Tensor, scale: AdvantageScale = "group") -> Tensor:
    """Computes GRPO's advantages, (score - group mean) / std, of shape [prompts, samples].

    `scale` says whether std is that of the prompt's group or of the whole batch, or is left out.
    """
    return _scaled(_centered(scores), scores, scale)


def leave_one_out_advantages(scores: Tensor, scale: AdvantageScale = "none") -> Tensor:
    """Computes RLOO's advantages: each score - the mean score of the prompt's other replies."""
    count = _count(scores)
    return _scaled(_centered(scores) * count / (count - 1).clamp(min=1), scores, scale)


def reinforce_pp_advantages(
    scores: Tensor, log_ratio: Tensor, mask: Tensor, kl_coef: float
) -> Tensor:
    """Computes REINFORCE++'s advantages for each token, of shape [prompts, samples, time].

    A token's return is score - kl_coef * (the sum of `log_ratio` from that token to the end). The
    returns are then whitened over the whole batch.
    """
    mask = mask & ~scores.isnan()[..., None]
    returns = token_rewards(scores, log_ratio, mask, kl_coef).flip(-1).cumsum(-1).flip(-1)
    if is_flat(returns.masked_fill(~mask, torch.nan).flatten()):
        return torch.zeros_like(returns)
    return whiten(returns, mask)


def kl_penalty(log_probs: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    """Computes the k3 estimate of KL(policy ‖ reference) for each token.

    The estimate is multiplied by the probability ratio of the policy to the `old` policy, which
    makes its gradient unbiased.
    """
    gap = reference - log_probs
    return (gap.expm1() - gap) * (log_probs - old).exp()


def _count(scores: Tensor) -> Tensor:
    return (~scores.isnan()).sum(-1, keepdim=True)


def _centered(scores: Tensor) -> Tensor:
    """Subtracts each group's mean from its scores.

    A group of equal scores gives exactly 0, or dividing by the std would magnify the mean's
    rounding error.
    """
    centered = (scores - scores.nanmean(-1, keepdim=True)).nan_to_num(0)
    return centered.masked_fill(is_flat(scores)[..., None], 0)


def _scaled(advantages: Tensor, scores: Tensor, scale: AdvantageScale) -> Tensor:
    if scale == "none":
        return advantages
    pool = scores if scale == "group" else scores.reshape(1, -1)
    variance = _centered(pool).square().sum(-1, keepdim=True) / (_count(pool) - 1).clamp(min=1)
    return advantages / (variance.sqrt() + 1e-4)

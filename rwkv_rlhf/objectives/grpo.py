"""GRPO (Shao et al., 2024) and RLOO (Ahmadian et al., 2024): the group is the baseline."""

from torch import Tensor

from rwkv_rlhf.objectives.ppo import ClippedLoss, policy_loss


def group_advantages(scores: Tensor) -> Tensor:
    """[prompts, samples] -> the same: in standard deviations from the prompt's mean."""
    return (scores - scores.mean(-1, keepdim=True)) / (scores.std(-1, keepdim=True) + 1e-4)


def leave_one_out_advantages(scores: Tensor) -> Tensor:
    """[prompts, samples] -> the same: the score less the mean of the prompt's other replies."""
    return scores - (scores.sum(-1, keepdim=True) - scores) / (scores.shape[-1] - 1)


def grpo_loss(
    log_probs: Tensor,
    old: Tensor,
    reference: Tensor,
    advantages: Tensor,
    clip: float,
    kl_coef: float,
) -> ClippedLoss:
    """For each token. The KL's estimate is weighed by the ratio, which unbiases its gradient."""
    loss, clipped = policy_loss(log_probs, old, advantages, clip)
    if not kl_coef:
        return ClippedLoss(loss, clipped)
    gap = reference - log_probs
    return ClippedLoss(loss + kl_coef * (gap.expm1() - gap) * (log_probs - old).exp(), clipped)

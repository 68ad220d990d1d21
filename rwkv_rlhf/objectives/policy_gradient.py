"""The variants of the policy's loss, from DAPO, Dr. GRPO, GSPO and CISPO."""

import torch
from torch import Tensor

from rwkv_rlhf.objectives.ppo import ClippedLoss, policy_loss
from rwkv_rlhf.options.online import LossNormalization, PolicyGradientOptions


def token_losses(
    log_probs: Tensor,
    old: Tensor,
    sampler: Tensor,
    advantages: Tensor,
    reply_lengths: Tensor,
    options: PolicyGradientOptions,
) -> ClippedLoss:
    """The policy's loss that the options choose. The lengths are [replies], the rest [tokens]."""
    if options.importance_sampling_level == "sequence":
        ratio = sequence_ratio(log_probs - old, reply_lengths)
    else:
        ratio = (log_probs - old).exp()
    clip_high = options.clip_high or options.clip
    if options.loss == "cispo":
        losses, clipped = cispo_loss(log_probs, ratio, advantages, 1 + clip_high)
    else:
        losses, clipped = policy_loss(ratio, advantages, options.clip, clip_high)
    if options.max_sampler_weight:
        losses = losses * sampler_weights(old, sampler, options.max_sampler_weight)
    return ClippedLoss(losses, clipped)


def sequence_ratio(log_ratio: Tensor, lengths: Tensor) -> Tensor:
    """[tokens], [replies] -> [tokens]: for each, the geometric mean of its reply's ratios."""
    reply = torch.repeat_interleave(lengths, output_size=len(log_ratio))
    sums = log_ratio.new_zeros(len(lengths)).index_add(0, reply, log_ratio)
    return (sums / lengths.clamp(min=1)).exp().index_select(0, reply)


def cispo_loss(log_probs: Tensor, ratio: Tensor, advantages: Tensor, cap: float) -> ClippedLoss:
    """[tokens]: REINFORCE, weighed by the capped ratio. So no token loses its gradient."""
    return ClippedLoss(-ratio.detach().clamp(max=cap) * advantages * log_probs, ratio > cap)


def sampler_weights(old: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """[tokens]: truncated importance weights, from the trainer's and the sampler's log-probs."""
    return (old - sampler).exp().clamp(max=cap)


def loss_weights(mask: Tensor, normalization: LossNormalization, max_length: int) -> Tensor:
    """[..., time] -> the same: what each token's loss counts in the loss of all these replies.

    They are fixed before the replies are split, so micro-batches and ranks change nothing.
    """
    replies = mask[..., 0].numel()
    if normalization == "token":
        return mask / mask.sum().clamp(min=1)
    if normalization == "sequence":
        return mask / (replies * mask.sum(-1, keepdim=True).clamp(min=1))
    return mask / (replies * max_length)


def overlong_penalty(lengths: Tensor, max_length: int, buffer: float) -> Tensor:
    """DAPO's: 0 until the last `buffer` tokens, over which it rises to 1."""
    return ((lengths - (max_length - buffer)) / buffer).clamp(0, 1)

"""Variants of the policy-gradient loss, from DAPO, Dr. GRPO, GSPO and CISPO."""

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
    """Computes each token's policy loss, in the variant that the options choose.

    `log_probs`, `old` and `sampler` are log-probabilities under the current policy, the policy
    before this step's updates, and the sampler. `reply_lengths` is [replies], and the other tensors
    are [tokens].
    """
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
    """Computes GSPO's importance ratio, the geometric mean of a reply's token ratios.

    `log_ratio` is [tokens] and `lengths` is [replies]. The result, [tokens], repeats each reply's
    ratio for its tokens.
    """
    reply = torch.repeat_interleave(lengths, output_size=len(log_ratio))
    sums = log_ratio.new_zeros(len(lengths)).index_add(0, reply, log_ratio)
    return (sums / lengths.clamp(min=1)).exp().index_select(0, reply)


def cispo_loss(log_probs: Tensor, ratio: Tensor, advantages: Tensor, cap: float) -> ClippedLoss:
    """Computes CISPO's loss for each token: -min(ratio, cap) * advantage * log_prob.

    The ratio is detached, so unlike under PPO's clipping, no token loses its gradient.
    """
    return ClippedLoss(-ratio.detach().clamp(max=cap) * advantages * log_probs, ratio > cap)


def sampler_weights(old: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """Computes each token's truncated importance weight, min(exp(old - sampler), cap).

    It corrects for the mismatch between the trainer's log-probabilities, `old`, and the sampler's.
    """
    return (old - sampler).exp().clamp(max=cap)


def loss_weights(mask: Tensor, normalization: LossNormalization, max_length: int) -> Tensor:
    """Returns each token's weight in the batch's loss, in the shape of `mask`, [..., time].

    `token` averages over all tokens, and `sequence` averages within each reply and then over
    replies. Otherwise the sum is divided by replies * max_length. The weights are computed before
    the batch is split, so the loss does not depend on micro-batches or ranks.
    """
    replies = mask[..., 0].numel()
    if normalization == "token":
        return mask / mask.sum().clamp(min=1)
    if normalization == "sequence":
        return mask / (replies * mask.sum(-1, keepdim=True).clamp(min=1))
    return mask / (replies * max_length)


def overlong_penalty(lengths: Tensor, max_length: int, buffer: float) -> Tensor:
    """Computes DAPO's length penalty for each reply.

    It is 0 up to max_length - buffer tokens, and rises linearly to 1 at `max_length`.
    """
    return ((lengths - (max_length - buffer)) / buffer).clamp(0, 1)

"""The `Rollout`, which holds one iteration's replies with their scores and per-token values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.packing import TokenKind


@dataclass(frozen=True)
class Rollout:
    """One iteration's sampled replies, with their scores, log-probabilities and values.

    Every rank holds the whole rollout on its CPU, so training does not depend on which rank sampled
    which reply.

    `loss_mask` is true for the tokens that the policy sampled. It is false after a reply's end, and
    where a tool or an environment inserted text. The other per-token tensors are 0 wherever the
    mask is false.
    """

    examples: list[Example]  # each prompt, with its replies as the responses
    stopped: Tensor  # [prompts, samples]: false for a reply that ran into a limit
    lengths: Tensor  # [prompts, samples]: in tokens, including those that tools inserted
    scores: Tensor  # [prompts, samples]: the reward, before any penalty. NaN if no source gave one
    loss_mask: Tensor  # [prompts, samples, time], as are all below
    sampler_log_probs: Tensor  # as computed while sampling, token by token
    log_probs: Tensor  # under the policy that sampled, as a training pass computes them
    entropy: Tensor
    ref_log_probs: Tensor | None = None
    values: Tensor | None = None  # the critic's value of the state before each token
    step_rewards: Tensor | None = None  # each reasoning step's reward, at its last token

    @property
    def ref_log_ratio(self) -> Tensor:
        """Per-token log(policy / reference), [prompts, samples, time]; 0 with no reference."""
        return self.log_probs - (
            self.log_probs if self.ref_log_probs is None else self.ref_log_probs
        )

    @property
    def kl(self) -> Tensor:
        """An unbiased estimate of each reply's KL from the reference model, in nats.

        The shape is [prompts, samples].
        """
        return self.ref_log_ratio.sum(-1)

    def select_tokens(self, per_token: Tensor, prompts: list[int]) -> Tensor:
        """Gathers the given prompts' sampled tokens from [prompts, samples, time] into [tokens].

        The order is that of a packed batch of those prompts.
        """
        return per_token[prompts][self.loss_mask[prompts]]


class AdvantageEstimates(NamedTuple):
    """Per-token advantages and optional returns, each of shape [prompts, samples, time]."""

    advantages: Tensor
    returns: Tensor | None = None  # the targets of a critic


class TokenInputs(NamedTuple):
    """The rollout's values for a micro-batch's sampled tokens, as inputs to the loss.

    The tensors are on the device, and all but `reply_lengths` have shape [tokens].
    """

    old_log_probs: Tensor
    sampler_log_probs: Tensor
    advantages: Tensor
    loss_weights: Tensor  # sum(losses * these) is the minibatch's loss, by `loss_normalization`
    mean_weights: Tensor  # sum(x * these) is the mean of x over the minibatch's tokens
    ref_log_probs: Tensor | None
    old_values: Tensor | None
    returns: Tensor | None
    reply_lengths: Tensor  # [replies]


def build_loss_mask(examples: Sequence[Example]) -> Tensor:
    """Returns a [prompts, samples, time] mask that is true for the tokens the policy sampled."""
    rows = [
        torch.from_numpy(response[:, 1] == TokenKind.RESPONSE)
        for example in examples
        for response in example.responses
    ]
    padded = pad_sequence(rows, batch_first=True)
    return padded.view(len(examples), -1, padded.shape[-1])


def scatter_tokens(flat: Tensor, loss_mask: Tensor) -> Tensor:
    """Scatters [tokens] values into a zero-filled CPU tensor with the shape of `loss_mask`.

    This is the inverse of `Rollout.select_tokens`.
    """
    return torch.zeros(loss_mask.shape).masked_scatter(loss_mask, flat.float().cpu())

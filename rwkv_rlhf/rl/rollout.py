"""The replies of one iteration, and what is known of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.packing import TokenKind


@dataclass(frozen=True)
class Rollout:
    """Every rank holds all of it, on its CPU. So nothing learned depends on who sampled what.

    `loss_mask` is true for the tokens that the policy sampled. It is false after a reply's end,
    and may have holes, where text was put in. The tensors of its shape are 0 where it is false.
    """

    examples: list[Example]  # each prompt, with its replies as the responses
    stopped: Tensor  # [prompts, samples]: false for a reply that ran into a limit
    lengths: Tensor  # [prompts, samples]: in tokens, with any that tools put in
    scores: Tensor  # [prompts, samples]: the reward, before any penalty. NaN if no source gave one
    loss_mask: Tensor  # [prompts, samples, time], as are all below
    sampler_log_probs: Tensor  # as computed while sampling, token by token
    log_probs: Tensor  # under the policy that sampled, as a training pass computes them
    entropy: Tensor
    ref_log_probs: Tensor | None = None
    values: Tensor | None = None  # the critic's, of the state before each token
    step_rewards: Tensor | None = None  # parts of the score, where a step has earned them

    @property
    def ref_log_ratio(self) -> Tensor:
        """[prompts, samples, time]: of the policy to the reference model. With none, it is 0."""
        return self.log_probs - (
            self.log_probs if self.ref_log_probs is None else self.ref_log_probs
        )

    @property
    def kl(self) -> Tensor:
        """[prompts, samples]: an unbiased estimate of the KL from the reference model, in nats."""
        return self.ref_log_ratio.sum(-1)

    def select_tokens(self, per_token: Tensor, prompts: list[int]) -> Tensor:
        """[prompts, samples, time] -> [tokens], in the order of a batch of those prompts."""
        return per_token[prompts][self.loss_mask[prompts]]


def build_loss_mask(examples: Sequence[Example]) -> Tensor:
    """[prompts, samples, time], from the kinds of the responses' tokens."""
    rows = [
        torch.from_numpy(response[:, 1] == TokenKind.RESPONSE)
        for example in examples
        for response in example.responses
    ]
    padded = pad_sequence(rows, batch_first=True)
    return padded.view(len(examples), -1, padded.shape[-1])


def scatter_tokens(flat: Tensor, loss_mask: Tensor) -> Tensor:
    """[tokens] -> the mask's shape, on the CPU: the inverse of `Rollout.select_tokens`."""
    return torch.zeros(loss_mask.shape).masked_scatter(loss_mask, flat.float().cpu())

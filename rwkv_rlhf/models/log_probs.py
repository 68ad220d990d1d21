"""The log-probabilities that a language model gives to the responses in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example, images_of
from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.packing import PackedBatch, pack


class TokenLogProbs(NamedTuple):
    """The log-probability, entropy and hidden state for each response token of a batch.

    Each tensor has one row for each token, in the order of the responses.
    """

    log_probs: Tensor
    entropy: Tensor
    hidden_states: Tensor  # from which the token was predicted


def compute_log_probs(
    model: Backbone, batch: PackedBatch, temperature: Tensor | float = 1.0, entropy: bool = False
) -> TokenLogProbs:
    """Runs the model, and returns the log-probability of each response token in the batch.

    `temperature` is a number, or a tensor of shape [response tokens, 1]. The returned entropy is 0
    unless `entropy` is true.
    """
    hidden = predicting_hidden_states(model, batch)
    # The head is linear, so dividing its input equals dividing the far larger logits.
    log_probs, entropies = model.head(
        hidden / temperature, batch.tokens[batch.loss_positions], entropy
    )
    return TokenLogProbs(log_probs, entropies, hidden)


def predicting_hidden_states(model: Backbone, batch: PackedBatch) -> Tensor:
    """Returns the hidden state that predicts each response token, as [response tokens, width]."""
    return model.hidden_states(batch)[0].index_select(0, batch.previous[batch.loss_positions])


def response_log_probs(
    model: Backbone, examples: Sequence[Example], device: torch.device
) -> Tensor:
    """Returns each response's log-probability, summed over its tokens, as [responses]."""
    lengths = [length for example in examples for length in example.response_lengths]
    per_token = compute_log_probs(model, pack_examples(examples, device)).log_probs
    return torch.stack([response.sum() for response in per_token.split(lengths)])


def pack_examples(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    """Packs examples into a batch on `device`, with one sequence for each response, in order."""
    sequences = [sequence for example in examples for sequence in example.sequences()]
    return pack(sequences, images_of(examples)).to(device)

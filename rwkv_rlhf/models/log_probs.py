"""The log-probabilities that a language model gives to the responses in a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example, images_of
from rwkv_rlhf.models.base import Backbone
from rwkv_rlhf.packing import PackedBatch, pack


class TokenLogProbs(NamedTuple):
    """A row for each response token of a batch, in the order of the responses."""

    log_probs: Tensor
    entropy: Tensor
    hidden_states: Tensor  # from which the token was predicted


def compute_log_probs(
    model: Backbone, batch: PackedBatch, temperature: Tensor | float = 1.0, entropy: bool = False
) -> TokenLogProbs:
    """`temperature` is a number or [response tokens, 1]. The entropy is 0 unless asked for."""
    hidden = predicting_hidden_states(model, batch)
    # The head is linear, so its input can be divided in place of its far larger output.
    log_probs, entropies = model.head(
        hidden / temperature, batch.tokens[batch.loss_positions], entropy
    )
    return TokenLogProbs(log_probs, entropies, hidden)


def predicting_hidden_states(model: Backbone, batch: PackedBatch) -> Tensor:
    """[response tokens, width]: the vectors from which they are predicted."""
    return model.hidden_states(batch)[0].index_select(0, batch.previous[batch.loss_positions])


def response_log_probs(
    model: Backbone, examples: Sequence[Example], device: torch.device
) -> Tensor:
    """[responses]: the sum over each one's tokens."""
    lengths = [length for example in examples for length in example.response_lengths]
    per_token = compute_log_probs(model, pack_examples(examples, device)).log_probs
    return torch.stack([response.sum() for response in per_token.split(lengths)])


def pack_examples(examples: Sequence[Example], device: torch.device) -> PackedBatch:
    """A sequence for each response, in their order."""
    sequences = [sequence for example in examples for sequence in example.sequences()]
    return pack(sequences, images_of(examples)).to(device)

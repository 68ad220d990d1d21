"""The log-probabilities that a language model gives to the responses in a batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example, images_of
from rwkv_rlhf.models.base import Backbone, Chunking, State
from rwkv_rlhf.models.chunks import Outputs, Rows, run_in_chunks
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.packing import PackedBatch, pack


class TokenLogProbs(NamedTuple):
    """The log-probability and entropy at each response token, in the order of the responses."""

    log_probs: Tensor
    entropy: Tensor
    values: Tensor | None = None  # a critic's value of the text before each token


def compute_log_probs(
    model: Backbone,
    batch: PackedBatch,
    temperature: Tensor | float = 1.0,
    entropy: bool = False,
    value_head: ScalarHead | None = None,
) -> TokenLogProbs:
    """Runs the model, and returns the log-probability of each response token in the batch.

    `temperature` is a number, or a tensor of shape [response tokens, 1]. The returned entropy is 0
    unless `entropy` is true. A `value_head` reads the same hidden states as the language head.
    """
    targets = batch.tokens[batch.loss_positions]

    def read(hidden: Tensor, rows: Rows) -> Outputs:
        divisor = temperature[rows] if isinstance(temperature, Tensor) else temperature
        # The head is linear, so dividing its input equals dividing the far larger logits.
        outputs: Outputs = model.head(hidden / divisor, targets[rows], entropy)
        return (*outputs, value_head(hidden)[:, 0]) if value_head else outputs

    return TokenLogProbs(*read_response_tokens(model, batch, read))


def read_response_tokens(
    model: Backbone,
    batch: PackedBatch,
    read: Callable[[Tensor, Rows], Outputs],
    chunking: Chunking | None = None,
) -> Outputs:
    """Applies `read(hidden, rows)` to the hidden states that predict the batch's response tokens.

    A large batch is cut into chunks, and `read` is then called for each. `rows` selects the call's
    tokens among all response tokens. Each result has one row for each response token.
    """

    def run_pass(
        chunk: PackedBatch, state: State | None, positions: Tensor, rows: Rows
    ) -> tuple[Outputs, State]:
        hidden, final = model.hidden_states(chunk, state)
        return read(hidden.index_select(0, positions), rows), final

    return run_in_chunks(model, run_pass, batch, batch.previous[batch.loss_positions], chunking)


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

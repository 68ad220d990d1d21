"""Computes how likely a language model finds given continuations of a context."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.models.base import Backbone, Chunking
from rwkv_rlhf.models.chunks import Outputs, Rows
from rwkv_rlhf.models.log_probs import read_response_tokens
from rwkv_rlhf.models.reward import scoring
from rwkv_rlhf.packing import NO_IMAGES, Images, PackedBatch, Span, TokenKind, pack


class Likelihood(NamedTuple):
    """What a language model makes of one continuation."""

    log_prob: float  # summed over its tokens
    is_greedy: bool  # whether each of its tokens is the most likely one


@torch.no_grad()
def compute_likelihoods(
    model: Backbone, groups: Iterable[Sequence[Span]], images: Images = NO_IMAGES
) -> list[Likelihood]:
    """Returns the likelihood of the response tokens of each sequence, in order.

    The sequences of a group share their context, which is computed once.
    """
    results = list[Likelihood]()
    with console.progress("Scoring", "tokens") as bar:
        for sequences in scoring.in_batches(groups):
            batch = pack(sequences, images)
            lengths = [int((x[:, 1] == TokenKind.RESPONSE).sum()) for x in sequences]
            results += _summed(_read_tokens(model, batch).split(lengths))
            bar.update(len(batch.tokens))
    return results


def _read_tokens(model: Backbone, batch: PackedBatch) -> Tensor:
    """Returns each response token's log-probability, and 1 if it is the argmax: [tokens, 2]."""
    targets = batch.tokens[batch.loss_positions].to(model.device)
    if not len(targets):
        return torch.empty(0, 2)

    def read(hidden: Tensor, rows: Rows) -> Outputs:
        def reduce(logits: Tensor, part: slice) -> Tensor:
            own = targets[rows][part, None]
            log_probs = logits.log_softmax(-1, dtype=torch.float32).gather(1, own)
            return torch.cat([log_probs, logits.argmax(-1, keepdim=True) == own], 1)

        return (model.head(hidden, reduce),)

    return read_response_tokens(model, batch, read, Chunking(scoring.TOKENS))[0].cpu()


def _summed(continuations: Iterable[Tensor]) -> Iterator[Likelihood]:
    for tokens in continuations:
        yield Likelihood(float(tokens[:, 0].double().sum()), bool(tokens[:, 1].all()))

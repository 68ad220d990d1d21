"""Reads any number of texts, of any length, in the memory of one batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rwkv_rlhf.models import State
from rwkv_rlhf.packing import Fork, PackedBatch, Span, fork, pack

TOKENS = 4096  # in one batch

Network = Callable[[PackedBatch, State | None], tuple[Tensor, State]]


def last_hidden_states(
    network: Network, groups: Iterable[Sequence[Span]], device: torch.device
) -> Iterator[Tensor]:
    """The last hidden vector of each sequence, in order, some at a time.

    Small groups share a batch. A large one is read piece by piece, and its state is carried along.
    """

    def together(forks: list[Fork]) -> Iterator[Tensor]:
        if forks:
            batch = pack(forks).to(device)
            yield network(batch, None)[0][batch.last[batch.stems :]]

    def carried(tokens: Span, last: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        for start in range(0, len(tokens), TOKENS):
            hidden, state = network(pack([Fork(tokens[start : start + TOKENS])]).to(device), state)
            last = hidden[-1:].clone()
        return last, state

    waiting: list[Fork] = []
    free = TOKENS
    for forked in map(fork, groups):
        size = len(forked.stem) + sum(map(len, forked.branches))
        if size > free:
            yield from together(waiting)
            waiting, free = [], TOKENS
        if size > TOKENS:
            stem = carried(forked.stem, torch.empty(0), None)
            yield from (carried(branch, *stem)[0] for branch in forked.branches)
        else:
            waiting.append(forked)
            free -= size
    yield from together(waiting)

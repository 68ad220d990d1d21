"""The packed batch: one flat run of tokens in which responses fork from their prompt.

    stem 0 ──┬── branch 0        stem 1 ──┬── branch 2
             └── branch 1                 └── branch 3

Stems come first, then the branches in the order of their stems. Any segment may be empty.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


class TokenKind(IntEnum):
    """`RESPONSE` tokens carry loss. A reward model has an embedding for each kind."""

    PROMPT = 0
    RESPONSE = 1
    PADDING = 2


Span = NDArray[np.int64]
"""[length, 2]: each token's id and its `TokenKind`."""


def span(tokens: ArrayLike, kinds: ArrayLike) -> Span:
    """Pairs token ids with their kinds, or with one kind for all."""
    return np.stack(np.broadcast_arrays(tokens, kinds), axis=1).astype(np.int64)


class Fork(NamedTuple):
    """A shared prefix, and what follows it."""

    stem: Span
    branches: Sequence[Span] = ()


def fork(sequences: Sequence[Span]) -> Fork:
    """Makes a stem of all that the sequences share at their start, and a branch of each rest."""
    shared = min(map(len, sequences))
    for other in sequences[1:]:
        differs = np.flatnonzero((other[:shared] != sequences[0][:shared]).any(axis=1))
        shared = int(differs[0]) if len(differs) else shared
    return Fork(sequences[0][:shared], [sequence[shared:] for sequence in sequences])


class PackedBatch(NamedTuple):
    """In `previous` and `last`, position `len(tokens) + i` is the state that stem i starts from."""

    tokens: Tensor  # [tokens]
    kinds: Tensor  # [tokens]
    previous: Tensor  # [tokens]: the position that each token follows
    segments: Tensor  # [segments, 3]: start, length, and the stem continued (-1 for a stem)
    last: Tensor  # [segments]: the position that each segment ends on
    stems: int

    def to(self, device: torch.device) -> "PackedBatch":
        """A copy on that device."""
        *tensors, stems = self
        return PackedBatch._make([*(tensor.to(device) for tensor in tensors), stems])


def pack(forks: Sequence[Fork]) -> PackedBatch:
    """All stems come first, and then all branches, each in order."""
    stems = len(forks)
    spans = [tree.stem for tree in forks] + [branch for tree in forks for branch in tree.branches]
    parents = np.repeat(np.arange(stems), [len(tree.branches) for tree in forks])
    lengths = np.array([len(segment) for segment in spans])
    ends = lengths.cumsum()
    starts, filled = ends - lengths, lengths > 0
    tokens, kinds = np.concatenate(spans).T

    initial = len(tokens) + np.arange(stems)
    stem_ends = np.where(filled[:stems], ends[:stems] - 1, initial)
    follows = np.concatenate([initial, stem_ends[parents]])
    previous = np.arange(len(tokens)) - 1
    previous[starts[filled]] = follows[filled]

    segments = np.stack([starts, lengths, np.concatenate([np.full(stems, -1), parents])], axis=1)
    arrays = (tokens, kinds, previous, segments, np.where(filled, ends - 1, follows))
    return PackedBatch._make([*(torch.tensor(array, dtype=torch.int64) for array in arrays), stems])


def pack_rows(tokens: Tensor) -> PackedBatch:
    """Packs [batch, time] tokens as one stem a row, without leaving their device."""
    rows, time = tokens.shape
    row = torch.arange(rows, device=tokens.device)
    previous = torch.arange(rows * time, device=tokens.device) - 1
    previous[::time] = rows * time + row
    segments = torch.stack([row * time, torch.full_like(row, time), torch.full_like(row, -1)], 1)
    kinds = torch.full_like(previous, TokenKind.RESPONSE)
    return PackedBatch(tokens.flatten(), kinds, previous, segments, (row + 1) * time - 1, rows)

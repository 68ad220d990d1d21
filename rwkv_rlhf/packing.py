"""The packed batch: a forest of token segments, laid out flat, in which no prefix is repeated.

    system prompt ──┬── question A ──┬── chosen
                    │                └── rejected
                    └── question B ───── reply

Segments lie level by level: the roots, then their children in the order of their parents, and so
on. Any segment may be empty.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from rwkv_rlhf.support.image_tokens import digests_and_places
from rwkv_rlhf.support.images import Image

# A fork costs a state, and on a GPU the children wait for their parent.
MIN_TOKENS_SAVED = 16


class TokenKind(IntEnum):
    """`RESPONSE` tokens carry loss. A reward model has an embedding for each kind."""

    PROMPT = 0
    RESPONSE = 1
    PADDING = 2


Span = NDArray[np.int64]
"""[length, 2]: each token's id and its `TokenKind`."""

Images = Mapping[int, Image]
"""By digest: those that some placeholder tokens stand for."""
NO_IMAGES: Images = MappingProxyType({})


def span(tokens: ArrayLike, kinds: ArrayLike) -> Span:
    """Pairs token ids with their kinds, or with one kind for all."""
    return np.stack(np.broadcast_arrays(tokens, kinds), axis=1).astype(np.int64)


class Segments(NamedTuple):
    """The shape of a forest, as the WKV operators take it."""

    table: Tensor  # [segments, 3]: start, length, and parent (-1 for a root)
    # [depth + 1]: where each level starts, and the last ends. It stays on the CPU, for launches.
    levels: Tensor

    def level_slices(self) -> list[slice]:
        """The table's rows at each depth, the roots first."""
        return [slice(first, end) for first, end in pairwise(self.levels.tolist())]

    def to(self, device: torch.device) -> "Segments":
        """A copy for that device."""
        return Segments(self.table.to(device, non_blocking=True), self.levels)


class SlotSegments(Segments):
    """Of a decoding step: root i is token i. Its state is updated in place, with no gradient.

    A root of length 0 is an idle slot, whose state is left as it is and whose output is undefined.
    """

    @property
    def active(self) -> Tensor:
        """[slots]: whether each reads its token."""
        return self.table[:, 1] > 0


class BatchImages(NamedTuple):
    """The images of a batch, each once, and the tokens whose embeddings they replace."""

    images: Sequence[Image]
    positions: Tensor  # [placeholders], in the batch
    indices: Tensor  # [placeholders]: which image
    places: Tensor  # [placeholders]: which of its tokens

    def to(self, device: torch.device) -> "BatchImages":
        """The pixels are loaded later."""
        return BatchImages(self.images, *(x.to(device, non_blocking=True) for x in self[1:]))


class PackedBatch(NamedTuple):
    """In `previous` and `last`, position `len(tokens) + i` is the state that root i starts from."""

    tokens: Tensor  # [tokens]
    kinds: Tensor  # [tokens]
    previous: Tensor  # [tokens]: the position that each token follows
    last: Tensor  # [segments]: the position that each segment ends on
    leaves: Tensor  # [sequences]: the segment that each sequence ends with
    # The `RESPONSE` tokens of one sequence after another. A shared one is there for each.
    loss_positions: Tensor
    segments: Segments
    roots: int
    images: BatchImages | None = None  # at whose positions `tokens` is 0

    @property
    def ends(self) -> Tensor:
        """[sequences]: the position of each one's last token."""
        return self.last[self.leaves]

    def to(self, device: torch.device) -> "PackedBatch":
        """A copy on that device. It does not wait for the device."""
        *tensors, segments, roots, images = self
        moved = [tensor.to(device, non_blocking=True) for tensor in tensors]
        return PackedBatch._make([*moved, segments.to(device), roots, images and images.to(device)])


@dataclass
class _Node:
    """Of a prefix tree: the first `depth` tokens of one of the sequences."""

    depth: int
    sequence: int
    children: list["_Node"] = field(default_factory=list)  # none for the sequence's own end


def shared_length(first: Span, second: Span) -> int:
    """How many tokens they have in common at their start, kinds included."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) // 2 if len(differs) else length


def pack(sequences: Sequence[Span], images: Images = NO_IMAGES) -> PackedBatch:
    """Computes each shared prefix once, unless that would save too little.

    All roots start from one state. Sequences with states of their own go to `pack_segments`.
    """
    return pack_segments(*prefix_forest(sequences), images)


def prefix_forest(sequences: Sequence[Span]) -> tuple[list[Span], list[int], list[int]]:
    """The arguments of `pack_segments`: the segments, their parents, and each sequence's last."""
    spans: list[Span] = []
    parents: list[int] = []
    leaves = [0] * len(sequences)
    queue = [(_prefix_tree(sequences), -1, 0)]  # a node, its parent segment, and where that ends
    for top, parent, start in queue:
        pending = top.children[::-1]
        while pending:
            node = pending.pop()
            saved = (node.depth - start) * (len(node.children) - 1)
            if node.children and saved < MIN_TOKENS_SAVED:
                pending += node.children[::-1]
                continue
            if node.children:
                queue.append((node, len(spans), node.depth))
            else:
                leaves[node.sequence] = len(spans)
            spans.append(sequences[node.sequence][start : node.depth])
            parents.append(parent)
    return spans, parents, leaves


def pack_segments(
    spans: Sequence[Span],
    parents: Sequence[int],
    leaves: Sequence[int] | None = None,
    images: Images = NO_IMAGES,
) -> PackedBatch:
    """A given forest, whose parents never decrease. By default each segment ends a sequence."""
    lengths = np.array([len(segment) for segment in spans])
    ends = lengths.cumsum()
    starts = ends - lengths
    tokens, kinds = np.concatenate(spans).T
    previous, carries_loss = np.arange(len(tokens)) - 1, kinds == TokenKind.RESPONSE

    levels, last = [0], list[int]()
    loss_paths: list[NDArray[np.int64]] = []  # from the root to each segment's end
    for index, (start, end, parent) in enumerate(
        zip(starts.tolist(), ends.tolist(), parents, strict=True)
    ):
        if parent >= levels[-1]:
            levels.append(index)
        follows = len(tokens) + index if parent < 0 else last[parent]
        previous[start : min(start + 1, end)] = follows
        last.append(end - 1 if end > start else follows)
        own = start + np.flatnonzero(carries_loss[start:end])
        loss_paths.append(own if parent < 0 else np.concatenate([loss_paths[parent], own]))
    levels.append(len(spans))

    leaves = range(len(spans)) if leaves is None else leaves
    loss_positions = np.concatenate([loss_paths[leaf] for leaf in leaves])
    table = np.stack([starts, lengths, parents], axis=1)
    arrays = (tokens.clip(0), kinds, previous, last, leaves, loss_positions, table, levels)
    *tensors, table_tensor, levels_tensor = (
        torch.tensor(array, dtype=torch.int64) for array in arrays
    )
    segments = Segments(table_tensor, levels_tensor.cpu())
    return PackedBatch._make([*tensors, segments, levels[1], _find_images(tokens, images)])


def pack_rows(tokens: Tensor) -> PackedBatch:
    """Packs [batch, time] tokens as one root a row, without leaving their device."""
    rows, time = tokens.shape
    row = torch.arange(rows, device=tokens.device)
    positions = torch.arange(rows * time, device=tokens.device)
    previous = positions - 1
    previous[::time] = rows * time + row
    table = torch.stack([row * time, torch.full_like(row, time), torch.full_like(row, -1)], 1)
    segments = Segments(table, torch.tensor([0, rows], device="cpu"))
    kinds, last = torch.full_like(previous, TokenKind.RESPONSE), (row + 1) * time - 1
    return PackedBatch(tokens.flatten(), kinds, previous, last, row, positions, segments, rows)


def pack_slots(tokens: Tensor, active: Tensor) -> PackedBatch:
    """A decoding step. `tokens` and `active` are [slots]."""
    batch = pack_rows(tokens[:, None])
    batch.segments.table[:, 1] = active
    return batch._replace(segments=SlotSegments(*batch.segments))


def _find_images(tokens: NDArray[np.int64], images: Images) -> BatchImages | None:
    if not len(positions := np.flatnonzero(tokens < 0)):
        return None
    digests, places = digests_and_places(tokens[positions])
    distinct, indices = np.unique(digests, return_inverse=True)
    shown = [images[digest] for digest in distinct.tolist()]
    return BatchImages(shown, *map(torch.from_numpy, (positions, indices, places)))


def _prefix_tree(sequences: Sequence[Span]) -> _Node:
    """In sorted order, each sequence leaves the tree where it leaves the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    path = [_Node(0, 0, [_Node(len(sequences[order[0]]), order[0])])]  # its inner nodes
    for before, index in pairwise(order):
        depth = shared_length(sequences[before], sequences[index])
        while path[-1].depth > depth:
            path.pop()
        if path[-1].depth < depth:
            fork = _Node(depth, index, [path[-1].children.pop()])
            path[-1].children.append(fork)
            path.append(fork)
        path[-1].children.append(_Node(len(sequences[index]), index))
    return path[0]

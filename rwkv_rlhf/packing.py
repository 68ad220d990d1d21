"""The packed batch: a forest of token segments, laid out flat, in which prefixes are shared.

    system prompt ──┬── question A ──┬── chosen
                    │                └── rejected
                    └── question B ───── reply

Segments are stored level by level: first the roots, then their children in the order of their
parents, and so on. Any segment may be empty.
"""

import math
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

# A prefix is shared only if that saves this many tokens, because each segment stores a state.
MIN_TOKENS_SAVED = 16
# On a GPU, each level waits for its longest segment. A token of that wait is priced as this many
# computed tokens.
_COST_OF_WAITING = 2
_MAX_LEVELS_TO_ALIGN = 8


class TokenKind(IntEnum):
    """A token's role in its sequence: prompt, response or padding.

    Only `RESPONSE` tokens count in the loss. A reward model learns an embedding for each kind.
    """

    PROMPT = 0
    RESPONSE = 1
    PADDING = 2


Span = NDArray[np.int64]
"""A token sequence of shape [length, 2]. Each row holds a token id and its `TokenKind`."""

Images = Mapping[int, Image]
"""The images that placeholder tokens stand for, keyed by each image's digest."""
NO_IMAGES: Images = MappingProxyType({})


def span(tokens: ArrayLike, kinds: ArrayLike) -> Span:
    """Returns a [length, 2] array of token ids and their kinds.

    `kinds` may be one value for all tokens.
    """
    return np.stack(np.broadcast_arrays(tokens, kinds), axis=1).astype(np.int64)


class Segments(NamedTuple):
    """The start, length and parent of each segment in a packed batch, as WKV kernels read them."""

    table: Tensor  # [segments, 3]: start, length, and parent (-1 for a root)
    # [depth + 1]: the table row at which each level starts, then the number of rows. It stays on
    # the CPU, where kernels are launched.
    levels: Tensor

    def level_slices(self) -> list[slice]:
        """Returns a slice of the table's rows for each depth of the forest, roots first."""
        return [slice(first, end) for first, end in pairwise(self.levels.tolist())]

    def to(self, device: torch.device, non_blocking: bool = True) -> "Segments":
        """Returns a copy whose table is on `device`. `levels` stays on the CPU."""
        return Segments(self.table.to(device, non_blocking=non_blocking), self.levels)


def table_column(table: Tensor, index: int) -> Tensor:
    """Returns `table[:, index]`, without making Inductor compile again for a table of one row."""
    return table[:, index : index + 1].sum(1)


class SlotSegments(Segments):
    """The segments of one decoding step, in which slot i is a root that holds only token i.

    Each slot's state is updated in place, without gradients. A root of length 0 is an idle slot:
    its state is unchanged and its output is undefined.
    """

    @property
    def active(self) -> Tensor:
        """A boolean mask of shape [slots], true for the slots that are not idle."""
        return table_column(self.table, 1) > 0


class BatchImages(NamedTuple):
    """The distinct images of a batch, and the placeholder tokens whose embeddings they replace."""

    images: Sequence[Image]
    positions: Tensor  # [placeholders]: each placeholder token's position in the batch
    indices: Tensor  # [placeholders]: the index of its image in `images`
    places: Tensor  # [placeholders]: its index among that image's tokens

    def to(self, device: torch.device, non_blocking: bool = True) -> "BatchImages":
        """Returns a copy whose index tensors are on `device`. No pixels are loaded yet."""
        moved = (x.to(device, non_blocking=non_blocking) for x in self[1:])
        return BatchImages(self.images, *moved)


class PackedBatch(NamedTuple):
    """A batch of sequences as one flat run of tokens, in which shared prefixes appear once.

    In `previous` and `last`, position `len(tokens) + i` stands for the initial state of root i.
    """

    tokens: Tensor  # [tokens]
    kinds: Tensor  # [tokens]
    previous: Tensor  # [tokens]: the position that each token follows
    last: Tensor  # [segments]: the position that each segment ends on
    leaves: Tensor  # [sequences]: the segment that each sequence ends with
    # Positions of the `RESPONSE` tokens, by sequence. A shared token is listed for each sequence.
    loss_positions: Tensor
    segments: Segments
    roots: int
    images: BatchImages | None = None  # `tokens` is 0 at the images' positions
    # [roots]: true for the roots that begin a text. It is only set if the others continue one.
    fresh_roots: Tensor | None = None

    @property
    def ends(self) -> Tensor:
        """The position of each sequence's last token, of shape [sequences]."""
        return self.last[self.leaves]

    def to(self, device: torch.device) -> "PackedBatch":
        """Returns a copy of the batch on `device`, using non-blocking transfers."""
        return PackedBatch._make(
            x if x is None or isinstance(x, int) else x.to(device, non_blocking=True) for x in self
        )


class Chunk(NamedTuple):
    """A run of a batch's tokens, packed as a batch of its own on the CPU."""

    batch: PackedBatch
    start: int  # the position of its first token in the whole batch
    segments: range  # the whole batch's segments, of which its own are the parts in this run
    # For each of its roots, the whole batch's segment whose latest state it starts from. That is
    # the root's parent or, if it has none or began in an earlier chunk, the segment itself.
    sources: list[int]


@dataclass
class _Node:
    """A prefix tree node, which stands for the first `depth` tokens of `sequences[sequence]`."""

    depth: int
    sequence: int
    children: list["_Node"] = field(default_factory=list)  # empty where the sequence ends


class _Forest(NamedTuple):
    spans: list[Span]
    parents: list[int]
    leaves: list[int]
    longest: dict[int, int]  # the length of each level's longest segment

    def cost(self) -> int:
        computed = sum(map(len, self.spans)) + MIN_TOKENS_SAVED * len(self.spans)
        return computed + _COST_OF_WAITING * sum(self.longest.values())


def shared_length(first: Span, second: Span) -> int:
    """Returns the length of two sequences' common prefix. Token ids and kinds must both match."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) // 2 if len(differs) else length


def pack(sequences: Sequence[Span], images: Images = NO_IMAGES) -> PackedBatch:
    """Packs sequences into a batch in which a shared prefix is computed once, wherever that pays.

    Of a few forests it takes the cheapest in tokens, segments and waiting. They differ in how much
    a fork within a response must save, and in whether all sequences end on the last level. All
    roots must start from the same state. Use `pack_segments` for different initial states.
    """
    tree, forests = _prefix_tree(sequences), []
    for least in (MIN_TOKENS_SAVED, 128, 1024, math.inf):
        forests.append(forest := _split(tree, sequences, least))
        if 1 < (levels := len(forest.longest)) <= _MAX_LEVELS_TO_ALIGN:
            forests.append(_split(tree, sequences, least, levels - 1))
    return pack_segments(*min(forests, key=_Forest.cost)[:3], images)


def prefix_forest(sequences: Sequence[Span]) -> tuple[list[Span], list[int], list[int]]:
    """Splits sequences into a forest that forks wherever that saves `MIN_TOKENS_SAVED` tokens.

    Returns the arguments of `pack_segments`: the segments, each segment's parent (-1 for a root),
    and the index of each sequence's last segment.
    """
    return _split(_prefix_tree(sequences), sequences, MIN_TOKENS_SAVED)[:3]


def pack_segments(
    spans: Sequence[Span],
    parents: Sequence[int],
    leaves: Sequence[int] | None = None,
    images: Images = NO_IMAGES,
) -> PackedBatch:
    """Builds a packed batch from segments that are already arranged as a forest.

    `parents` holds each segment's parent (-1 for a root) and must be non-decreasing. `leaves` holds
    each sequence's last segment. By default, every segment ends a sequence.
    """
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
    return PackedBatch._make([*tensors, segments, levels[1], _find_images(tokens, images), None])


def cut(batch: PackedBatch, max_tokens: int) -> list[Chunk]:
    """Cuts a batch into chunks of at most `max_tokens`, through prompts, forks and replies alike.

    Every token is stored after the tokens that it follows, so any run of them is a forest again,
    and the chunks can be computed in order. Only the first chunk can be shorter than the limit.
    """
    tokens, total = span(batch.tokens.cpu(), batch.kinds.cpu()), len(batch.tokens)
    starts, lengths, parents = batch.segments.table.cpu().numpy().T
    images = batch.images and batch.images.to(torch.device("cpu"), non_blocking=False)
    ends = starts + lengths
    chunks, start = [], 0
    for end in reversed(range(total, 0, -max_tokens)):
        # An empty segment at a cut goes to the earlier chunk, with the segment before it.
        first = int(np.searchsorted(ends, start, "right")) if start else 0
        past = max(int(np.searchsorted(ends, end, "right")), int(np.searchsorted(starts, end)))
        own = range(first, past)
        spans = [tokens[max(starts[at], start) : min(ends[at], end)] for at in own]
        packed = pack_segments(spans, np.maximum(parents[first:past] - first, -1).tolist(), [0])
        sources = [
            at if parents[at] < 0 or starts[at] < start else int(parents[at])
            for at in own[: packed.roots]
        ]
        packed = packed._replace(images=images and _images_within(images, start, end))
        chunks.append(Chunk(packed, start, own, sources))
        start = end
    return chunks


def pack_rows(tokens: Tensor) -> PackedBatch:
    """Packs [batch, time] token ids into a `PackedBatch` of sequences that share no prefix.

    The tokens stay on their device.
    """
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
    """Packs one decoding step, with one token for each slot.

    `tokens` and the boolean mask `active` have shape [slots].
    """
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


def _images_within(shown: BatchImages, start: int, end: int) -> BatchImages | None:
    """An image that lies across a cut is in both chunks, and so is encoded for each."""
    within = (shown.positions >= start) & (shown.positions < end)
    if not within.any():
        return None
    used, indices = shown.indices[within].unique(return_inverse=True)
    images = [shown.images[index] for index in used.tolist()]
    return BatchImages(images, shown.positions[within] - start, indices, shown.places[within])


def _split(
    tree: _Node, sequences: Sequence[Span], least_in_response: float, leaf_level: int = 0
) -> _Forest:
    """Lays a prefix tree out as segments, leaving out the forks that save too few tokens.

    Sequences that would end above `leaf_level` wait behind an empty segment, so that the long last
    segments all run side by side.
    """
    forest = _Forest([], [], [0] * len(sequences), {})
    queue = [(tree, -1, 0, 0)]  # a node, its parent segment, where that ends, and the next level
    for top, parent, start, level in queue:
        pending, kept, waiting = top.children[::-1], list[_Node](), list[_Node]()
        while pending:
            if not (node := pending.pop()).children:
                (waiting if level < leaf_level else kept).append(node)
                continue
            in_response = sequences[node.sequence][start, 1] == TokenKind.RESPONSE
            least = least_in_response if in_response else MIN_TOKENS_SAVED
            if (node.depth - start) * (len(node.children) - 1) < least:
                pending += node.children[::-1]
            else:
                kept.append(node)
        for node in [*kept, _Node(start, 0, waiting)] if waiting else kept:
            if node.children:
                queue.append((node, len(forest.spans), node.depth, level + 1))
            else:
                forest.leaves[node.sequence] = len(forest.spans)
            forest.spans.append(sequences[node.sequence][start : node.depth])
            forest.parents.append(parent)
            forest.longest[level] = max(forest.longest.get(level, 0), node.depth - start)
    return forest


def _prefix_tree(sequences: Sequence[Span]) -> _Node:
    """Builds the prefix tree of the sequences, and returns its root.

    The sequences are inserted in sorted order, so each one branches off where it first differs from
    the previous one.
    """
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    path = [_Node(0, 0, [_Node(len(sequences[order[0]]), order[0])])]  # inner nodes, root first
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

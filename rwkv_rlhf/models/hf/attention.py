"""Attention on a packed batch.

Each segment attends to itself and to its ancestors, whose keys and values are computed only once.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.packing import PackedBatch


class Cache(NamedTuple):
    """A key-value cache in which sequences with a common prefix share that prefix's entries.

    Each layer has one pool of keys and values, and each sequence is a row of indices into the pool.
    """

    pools: dict[int, tuple[Tensor, Tensor]]  # each layer's keys and values, [pool, heads, size]
    places: Tensor  # [rows, longest]: each sequence's indices into the pool, on the CPU
    lengths: Tensor  # [rows]: each sequence's number of tokens, on the CPU


def empty_cache(rows: int) -> Cache:
    """Returns a key-value cache for `rows` sequences that have no tokens yet."""
    lengths = torch.zeros(rows, dtype=torch.int64, device="cpu")
    return Cache({}, lengths.new_zeros(rows, 0), lengths)


def select_rows(cache: Cache, rows: Sequence[int]) -> Cache:
    """Returns a cache of the given rows, holding only the keys and values that they use."""
    lengths = cache.lengths[list(rows)]
    places = cache.places[list(rows), : int(lengths.max())]
    seen = torch.arange(places.shape[1]) < lengths[:, None]
    kept, places = places.where(seen, places[0, 0]).unique(return_inverse=True)
    kept = kept.to(next(iter(cache.pools.values()))[0].device, non_blocking=True)
    pools = {layer: (keys[kept], values[kept]) for layer, (keys, values) in cache.pools.items()}
    return Cache(pools, places, lengths)


def concat_caches(caches: Sequence[Cache]) -> Cache:
    """Concatenates the rows of several caches, in order.

    If the same cache is given several times, its keys and values are stored only once.
    """
    distinct = {id(cache): cache.pools for cache in caches if cache.pools}
    sizes = (len(next(iter(pools.values()))[0]) for pools in distinct.values())
    offsets = dict(zip(distinct, accumulate(sizes, initial=0), strict=False))
    pools = {}
    for layer in next(iter(distinct.values())):
        keys, values = zip(*(pools[layer] for pools in distinct.values()), strict=True)
        pools[layer] = (torch.cat(keys), torch.cat(values))
    places = _cat_padded([cache.places + offsets.get(id(cache), 0) for cache in caches])
    return Cache(pools, places, torch.cat([cache.lengths for cache in caches]))


def _cat_padded(tables: Sequence[Tensor]) -> Tensor:
    width = max(table.shape[1] for table in tables)
    return torch.cat([F.pad(table, (0, width - table.shape[1])) for table in tables])


class AttentionLayout:
    """Records which keys each token of a packed batch attends to in one forward pass.

    It is computed on the CPU before the pass, so the device is synchronised once and not in each
    layer. When gradients are off, each layer adds its keys and values to `cache`.
    """

    def __init__(self, batch: PackedBatch, before: Cache | None) -> None:
        starts, lengths, parents = batch.segments.table.cpu().T
        self.before = before = before or empty_cache(batch.roots)
        pooled = next((len(keys) for keys, _ in before.pools.values()), 0)
        device, all_positions = batch.tokens.device, starts.new_empty(len(batch.tokens))
        self.groups: list[list[Tensor]] = []

        def extend(rows: slice, places: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
            total = known + lengths[rows]
            width = int(total.max()) if len(total) else 0
            at = torch.arange(width) - known[:, None]
            old = F.pad(places, (0, width - places.shape[1]))
            new = torch.where(at < lengths[rows, None], pooled + starts[rows, None] + at, 0)
            places = torch.where(at < 0, old, new)
            if lengths[rows].any():
                step = torch.arange(int(lengths[rows].max()))
                real = step < lengths[rows, None]
                queries = torch.where(real, starts[rows, None] + step, 0)
                positions = torch.where(real, known[:, None] + step, 0)
                all_positions[queries[real]] = positions[real]
                group = (queries, real.flatten().nonzero()[:, 0], positions, places)
                self.groups.append([part.to(device, non_blocking=True) for part in group])
            return places, total

        above, levels = slice(0), [(before.places, before.lengths)]
        for level in batch.segments.level_slices():
            rows = parents[level] - above.start if level.start else slice(None)
            levels.append(extend(level, *(tensor[rows] for tensor in levels[-1])))
            above = level
        self.positions = all_positions.to(device, non_blocking=True)
        tables, totals = zip(*levels[1:], strict=True)
        self.cache = Cache({}, _cat_padded(tables), torch.cat(totals))


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    """Computes causal attention on a packed batch, as a transformers attention function.

    The inputs have shape [1, heads, tokens, size], and the output [1, tokens, heads, size].
    """
    attention_layout: AttentionLayout = options["attention_layout"]
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if past := attention_layout.before.pools.get(module.layer_idx):
        key, value = torch.cat([past[0], key]), torch.cat([past[1], value])
    if not torch.is_grad_enabled():
        attention_layout.cache.pools[module.layer_idx] = (key, value)

    if not key.is_cpu:  # with a mask and grouped keys, a GPU would keep every attention weight
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)

    outputs = []
    for queries, real, positions, places in attention_layout.groups:
        distance = positions[:, None, :, None] - torch.arange(places.shape[1], device=key.device)
        seen = (distance >= 0) & (distance < (options.get("sliding_window") or places.shape[1]))
        q, k, v = (
            tensor.transpose(1, 2) for tensor in (query[queries], key[places], value[places])
        )
        mixed = F.scaled_dot_product_attention(
            q, k, v, seen, scale=options.get("scaling"), enable_gqa=True
        )
        outputs.append(mixed.transpose(1, 2).flatten(0, 1)[real])
    return torch.cat(outputs)[None], None

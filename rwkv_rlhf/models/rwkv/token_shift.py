"""RWKV's token shift on a packed batch."""

from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.packing import PackedBatch, SlotSegments, table_column


def token_shift(x: Tensor, initial: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Returns each token's previous row of `x`, and each segment's last row.

    `x` is [tokens, width]. `initial`, [roots, width], comes before the first token of each root,
    and is updated in place in a decoding step.
    """
    if isinstance(batch.segments, SlotSegments):
        before = initial.clone()
        return before, initial.copy_(torch.where(batch.segments.active[:, None], x, before))
    before, last = _TokenShift.apply(
        x, initial.to(x.dtype), batch.previous, batch.last, batch.segments.table
    )
    return before, last


class _TokenShift(torch.autograd.Function):
    """Token shift with a custom backward pass.

    Autograd's backward pass would scatter every token, which no compiler can fuse. Under
    `torch.compile` this uses `where`, which does fuse. In eager mode it is faster to shift all rows
    at once, and then correct the rows at segment boundaries.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, initial: Tensor, previous: Tensor, last: Tensor, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(previous, last, table)
        tokens = x.shape[0]
        ctx.positions = tokens + initial.shape[0]

        def read(positions: Tensor) -> Tensor:
            from_x = x.index_select(0, positions.clamp(max=tokens - 1))
            from_initial = initial.index_select(0, (positions - tokens).clamp(min=0))
            return torch.where(positions[:, None] < tokens, from_x, from_initial)

        if torch.compiler.is_compiling():
            return read(previous), read(last)
        firsts = table[:, 0].clamp(max=tokens - 1)
        return x.roll(1, 0).index_copy_(0, firsts, read(previous[firsts])), read(last)

    @staticmethod
    def backward(ctx: Any, d_before: Tensor, d_last: Tensor) -> Any:
        previous, last, table = ctx.saved_tensors
        tokens, is_empty = d_before.shape[0], table_column(table, 1) == 0
        firsts = table_column(table, 0).clamp(max=tokens - 1)
        # Only a segment's end, or an initial state, is read by anything but the next token.
        sources = torch.cat([torch.where(is_empty, last, previous[firsts]), last])
        d_sources = torch.cat([d_before[firsts].masked_fill(is_empty[:, None], 0), d_last]).float()
        rows = torch.arange(1, sources.shape[0] + 1, device=sources.device)
        row_of = sources.new_zeros(ctx.positions).scatter_reduce(0, sources, rows, "amax")
        sums = d_sources.new_zeros(sources.shape[0] + 1, d_sources.shape[1])
        sums = sums.index_add(0, row_of[sources], d_sources).to(d_before.dtype)
        own, initial = row_of[:tokens], row_of[tokens:]
        d_x = d_before.roll(-1, 0)
        if torch.compiler.is_compiling():
            d_x = torch.where(own[:, None] > 0, sums[own], d_x)
        else:
            ends = sources.clamp(max=tokens - 1)
            d_x.index_copy_(0, ends, sums[own[ends]])
        return d_x, sums[initial], None, None, None

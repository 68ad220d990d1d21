"""Converts the padded token rows and masks that `RewardModel` accepts into sequences."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.packing import Span, TokenKind, span


def spans_from_masks(
    x: Tensor,
    mask: Tensor | None,
    prompt_mask: Tensor | None,
    prompt_lengths: Tensor | Sequence[int] | None,
    keep_padding: bool,
) -> list[Span]:
    """Converts padded [batch, time] token ids and their masks into one `Span` for each row.

    The masks mean the same as in `RewardModel.forward`. Padding tokens are dropped unless
    `keep_padding` is true.
    """
    if x.ndim != 2 or not x.numel() or x.is_floating_point():
        raise UserError(f"x must be token ids, [batch, time], and is {x.dtype} {list(x.shape)}.")
    if prompt_mask is not None and prompt_lengths is not None:
        raise UserError("Give prompt_mask or prompt_lengths, not both.")
    for name, given in (("mask", mask), ("prompt_mask", prompt_mask)):
        if given is not None and given.shape != x.shape:
            raise UserError(f"{name} has shape {list(given.shape)}, and x has {list(x.shape)}.")

    if mask is not None and not _holds_only(mask, 0, 1):
        raise UserError(
            "mask must be 1 for real tokens and 0 for padding. An additive mask is not supported."
        )
    if prompt_mask is not None and not _holds_only(prompt_mask, *TokenKind):
        raise UserError("An integer prompt_mask holds 0 (prompt), 1 (response) or 2 (padding).")

    real = torch.ones(x.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    if prompt_mask is None:
        lengths = torch.as_tensor([0] * len(x) if prompt_lengths is None else prompt_lengths).cpu()
        if lengths.shape != (len(x),) or (lengths < 0).any() or (lengths.double() % 1).any():
            raise UserError(f"prompt_lengths must be {len(x)} counts, one for each row.")
        if too_long := (lengths > real.sum(1)).nonzero().flatten().tolist():
            row = too_long[0]
            raise UserError(
                f"prompt_lengths is {int(lengths[row])} for row {row}, which has "
                f"{int(real[row].sum())} real tokens."
            )
        prompt_mask = real.cumsum(1) <= lengths[:, None]
    kinds = (~prompt_mask if prompt_mask.dtype == torch.bool else prompt_mask).cpu().long()
    kinds = kinds.masked_fill(~real, TokenKind.PADDING)

    rows = [span(*row) for row in zip(x.cpu().numpy(), kinds.numpy(), strict=True)]
    if keep_padding:
        return rows
    rows = [row[row[:, 1] != TokenKind.PADDING] for row in rows]
    if empty := [index for index, row in enumerate(rows) if not len(row)]:
        raise UserError(f"Row {empty[0]} is all padding, so it has no reward.")
    return rows


def _holds_only(mask: Tensor, *allowed: int) -> bool:
    return set(mask.unique().tolist()) <= set(allowed)

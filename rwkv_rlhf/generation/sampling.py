"""Picks the next token."""

import torch
from torch import Tensor


def sample_token(
    logits: Tensor, uniforms: Tensor, temperature: float, top_p: float = 1, top_k: int | None = None
) -> tuple[Tensor, Tensor]:
    """[rows, vocab], [rows] in [0, 1) -> a token for each row, and its log-probability.

    The token is where the uniform falls in the cumulative distribution. That is many times faster
    than `torch.multinomial`, and a row's choice does not depend on its neighbours.
    """
    probs = (logits.float() / (temperature or 1)).softmax(-1)
    weights, order = probs, None
    if top_p < 1 or top_k or not temperature:
        weights, order = probs.topk(min(top_k or len(probs.T), len(probs.T)) if temperature else 1)
        before = weights.cumsum(-1) - weights
        weights = weights * (before < top_p * weights.sum(-1, keepdim=True))
    cumulative = weights.cumsum(-1)
    # In (0, total], which no token without weight can be the first to reach.
    chosen = torch.searchsorted(cumulative, (1 - uniforms[:, None]) * cumulative[:, -1:])
    chosen = chosen.clamp(max=weights.shape[1] - 1)  # logits that are NaN
    tokens = chosen if order is None else order.gather(1, chosen)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()

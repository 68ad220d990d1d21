"""KTO (Ethayarajh et al., 2024)."""

import torch
from torch import Tensor


def kto_loss(log_ratio: Tensor, is_good: Tensor, kl: Tensor | float, beta: float) -> Tensor:
    """[replies] twice -> [replies]: a good reply should gain more than `kl`, and a bad one less.

    `log_ratio` is of the policy's probability of the reply to the reference model's.
    """
    gain = beta * (log_ratio - kl)
    return torch.where(is_good, -gain, gain).sigmoid()

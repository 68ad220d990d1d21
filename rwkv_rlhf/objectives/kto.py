"""KTO (Ethayarajh et al., 2024)."""

import torch
from torch import Tensor


def kto_loss(log_ratio: Tensor, is_good: Tensor, kl: Tensor | float, beta: float) -> Tensor:
    """Computes the KTO loss of each reply. All tensors but the scalar `kl` have shape [replies].

    `log_ratio` is log(policy probability / reference probability) of the reply. The loss pushes it
    above `kl` for a good reply, and below `kl` for a bad one.
    """
    gain = beta * (log_ratio - kl)
    return torch.where(is_good, -gain, gain).sigmoid()

"""The loss for training reward models on ratings."""

import torch
from torch import Tensor
from torch.nn import functional as F


def rating_loss(outputs: Tensor, targets: Tensor, is_binary: Tensor) -> Tensor:
    """Computes each rating's loss: binary cross-entropy where `is_binary`, or else squared error.

    All tensors have shape [ratings]. For binary ratings, `outputs` are logits.
    """
    cross_entropy = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
    return torch.where(is_binary, cross_entropy, (outputs - targets).square())

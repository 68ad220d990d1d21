"""Learning rewards from ratings."""

import torch
from torch import Tensor
from torch.nn import functional as F


def rating_loss(outputs: Tensor, targets: Tensor, is_binary: Tensor) -> Tensor:
    """[ratings] each -> [ratings]: binary cross-entropy on logits, or else the squared error."""
    cross_entropy = F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")
    return torch.where(is_binary, cross_entropy, (outputs - targets).square())

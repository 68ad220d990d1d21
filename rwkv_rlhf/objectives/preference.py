"""Learning rewards from comparisons."""

from beartype import beartype
from torch import Tensor
from torch.nn import functional as F


def pairwise_loss(
    preferred: Tensor, alternate: Tensor, margin: Tensor | float = 0.0, centering: float = 0.0
) -> Tensor:
    """[pairs], [pairs] -> [pairs]: the Bradley-Terry loss, in fp32."""
    preferred, alternate = preferred.float(), alternate.float()
    loss = -F.logsigmoid(preferred - alternate - margin)
    return loss + centering * (preferred + alternate).square() if centering else loss


@beartype
def loss_function(
    preferred: Tensor,
    alternate: Tensor,
    margin: Tensor | float | int = 0.0,
    centering: float | int = 0.0,
) -> Tensor:
    """The mean of -log sigmoid(preferred - alternate - margin) over the pairs.

    The loss alone leaves the level of the rewards free. `centering` weighs the square of each
    pair's sum, which holds it near zero.
    """
    return pairwise_loss(preferred, alternate, margin, centering).mean()


def wins(preferred: Tensor, alternate: Tensor) -> Tensor:
    """[pairs]: 1 where the preferred side leads, 0 where it trails, and a half for a tie."""
    return ((preferred > alternate).float() + (preferred >= alternate).float()) / 2

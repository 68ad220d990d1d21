"""The DPO, IPO, SimPO and ORPO losses, which train a policy directly on preference pairs."""

import torch
from torch import Tensor
from torch.nn import functional as F


def implicit_reward(kind: str, log_prob: Tensor, reference: Tensor, length: Tensor) -> Tensor:
    """Computes each response's implicit reward under DPO, IPO, SimPO or ORPO, before `beta`.

    `log_prob` and `reference` are the policy's and the reference model's log-probabilities, summed
    over the response's `length` tokens.
    """
    if kind in ("dpo", "robust"):  # Rafailov et al., 2023
        return log_prob - reference
    if kind == "ipo":  # Azar et al., 2023, averaged over tokens, as its authors ran it
        return (log_prob - reference) / length
    mean = log_prob / length
    if kind == "simpo":  # Meng et al., 2024
        return mean
    complement = -torch.expm1(mean.clamp(max=-1e-7))
    return mean - complement.log()  # ORPO's log-odds: Hong et al., 2024


def preference_loss(
    kind: str, difference: Tensor, chosen_loss: Tensor, beta: float, margin: Tensor | float = 0.0
) -> Tensor:
    """Computes the DPO, IPO, SimPO or ORPO loss of each pair.

    `difference` is the implicit reward of chosen - rejected. `chosen_loss` is the chosen response's
    mean SFT loss, which only ORPO uses.
    """
    if kind == "ipo":
        return (difference - (0.5 + margin) / beta).square()
    if kind == "orpo":
        return chosen_loss - beta * F.logsigmoid(difference - margin)
    return -F.logsigmoid(beta * difference - margin)


def robust_loss(loss: Tensor, flipped_loss: Tensor, flip_rate: float) -> Tensor:
    """Estimates without bias the loss on the true labels, if `flip_rate` of the labels are flipped.

    `loss` is each pair's loss as it is labelled, and `flipped_loss` its loss with the sides
    swapped. The result can be negative. See Chowdhury et al., 2024.
    """
    return ((1 - flip_rate) * loss - flip_rate * flipped_loss) / (1 - 2 * flip_rate)

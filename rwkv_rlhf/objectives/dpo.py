"""Losses that learn a policy from preferences directly. Each is a function of two rewards."""

import torch
from torch import Tensor
from torch.nn import functional as F


def implicit_reward(kind: str, log_prob: Tensor, reference: Tensor, length: Tensor) -> Tensor:
    """For each response, from the sums of its tokens' log-probabilities; before `beta`."""
    if kind == "dpo":  # Rafailov et al., 2023
        return log_prob - reference
    if kind == "ipo":  # Azar et al., 2023, for each token, as its authors ran it
        return (log_prob - reference) / length
    mean = log_prob / length
    if kind == "simpo":  # Meng et al., 2024
        return mean
    complement = -torch.expm1(mean.clamp(max=-1e-7))
    return mean - complement.log()  # ORPO's log-odds: Hong et al., 2024


def preference_loss(
    kind: str, difference: Tensor, chosen_loss: Tensor, beta: float, margin: Tensor | float = 0.0
) -> Tensor:
    """`difference` is the chosen reward less the rejected; `chosen_loss` its mean SFT loss."""
    if kind == "ipo":
        return (difference - (0.5 + margin) / beta).square()
    if kind == "orpo":
        return chosen_loss - beta * F.logsigmoid(difference - margin)
    return -F.logsigmoid(beta * difference - margin)

"""Aggregates a process reward model's step probabilities, and measures how it finds errors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf.options.reward import StepAggregation


def aggregate_steps(probabilities: Tensor, aggregation: StepAggregation) -> Tensor:
    """Returns the response's score up to and including each step, of shape [steps].

    The score is the running min, product or mean of the probabilities, or the latest step's own
    probability.
    """
    if aggregation == "min":
        return probabilities.cummin(0).values
    if aggregation == "product":
        return probabilities.cumprod(0)
    if aggregation == "mean":
        return probabilities.cumsum(0) / torch.ones_like(probabilities).cumsum(0)
    return probabilities


def first_error(is_correct: Sequence[bool]) -> int:
    """Returns the index (from 0) of the first incorrect step, or -1 if every step is correct."""
    return next((index for index, correct in enumerate(is_correct) if not correct), -1)


def first_error_f1(errors_found: float, clean_accepted: float) -> float:
    """Computes ProcessBench's F1, the harmonic mean of two accuracies.

    `errors_found` is the accuracy on solutions with an error, and `clean_accepted` the accuracy on
    correct solutions.
    """
    total = errors_found + clean_accepted
    return 2 * errors_found * clean_accepted / total if total else 0.0

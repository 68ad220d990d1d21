"""From the probability that each step is correct to a verdict on the response."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf.options.reward import StepAggregation


def aggregate_steps(probabilities: Tensor, aggregation: StepAggregation) -> Tensor:
    """[steps] -> [steps]: the score of the response as far as each."""
    if aggregation == "min":
        return probabilities.cummin(0).values
    if aggregation == "product":
        return probabilities.cumprod(0)
    if aggregation == "mean":
        return probabilities.cumsum(0) / torch.ones_like(probabilities).cumsum(0)
    return probabilities


def first_error(is_correct: Sequence[bool]) -> int:
    """Its index from 0, or -1 if every step is correct."""
    return next((index for index, correct in enumerate(is_correct) if not correct), -1)


def first_error_f1(errors_found: float, clean_accepted: float) -> float:
    """ProcessBench's: the harmonic mean of the accuracies on flawed and on clean solutions."""
    total = errors_found + clean_accepted
    return 2 * errors_found * clean_accepted / total if total else 0.0

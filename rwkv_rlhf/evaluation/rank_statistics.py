"""Measures of how well scores order things. Each is None where it is undefined."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    """The correlation of their ranks."""
    if not (np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def auc(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float | None:
    """The area under the ROC curve: how often a positive outscores a negative."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    if not (positives and negatives):
        return None
    return float(_ranks(scores)[is_positive].mean() - (positives + 1) / 2) / negatives


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """From 1. Equal values share the mean of theirs."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - (counts - 1) / 2)[inverse]

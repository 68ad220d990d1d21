"""Rank statistics of scores: Spearman's correlation and the area under the ROC curve."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def spearman(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    """Returns Spearman's rank correlation of two arrays, or None if either is constant."""
    if not (np.ptp(first) and np.ptp(second)):
        return None
    return float(np.corrcoef(_ranks(first), _ranks(second))[0, 1])


def auc(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float | None:
    """Returns the area under the ROC curve, or None unless both classes are present."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    if not (positives and negatives):
        return None
    return float(_ranks(scores)[is_positive].mean() - (positives + 1) / 2) / negatives


def _ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the rank of each value, starting at 1. Tied values get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - (counts - 1) / 2)[inverse]

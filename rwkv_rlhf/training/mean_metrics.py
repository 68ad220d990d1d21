"""Means of metrics over steps and ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.runs.history import Metrics


class MeanMetrics:
    """Accumulates named metrics, and averages them over steps and ranks."""

    def __init__(self) -> None:
        self._sums_and_counts: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, values: Tensor | float) -> None:
        """Adds values to the mean called `name`, with equal weight for each element.

        Tensors stay on their device until the mean is computed.
        """
        total, count = self._sums_and_counts.get(name, (0.0, 0))
        values = torch.as_tensor(values).detach().float()
        self._sums_and_counts[name] = (total + values.sum(), count + values.numel())

    @contextmanager
    def time(self, name: str) -> Iterator[None]:
        """Times the `with` block, and adds its seconds to the mean called `name`."""
        start = time.perf_counter()
        yield
        self.add(name, time.perf_counter() - start)

    def compute_and_reset(self) -> Metrics:
        """Returns each metric's mean over all ranks, and resets.

        All ranks must call it together.
        """
        local = {
            name: (float(total), count)
            for name, (total, count) in self._sums_and_counts.items()
            if count
        }
        self._sums_and_counts = {}
        totals: dict[str, float] = {}
        counts: dict[str, int] = {}
        for rank_sums in all_gather_object(local):
            for name, (total, count) in rank_sums.items():
                totals[name] = totals.get(name, 0) + total
                counts[name] = counts.get(name, 0) + count
        return {name: totals[name] / counts[name] for name in totals}

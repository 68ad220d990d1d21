"""Decides which examples each rank takes in each step.

Everything follows from the seed and the step's number. So a resumed run needs no loader state, and
every rank knows what the others hold without communicating.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class MicroBatch(NamedTuple):
    """One rank's examples for one forward and backward pass."""

    indices: list[int]
    # A rank with nothing to do repeats an example, since the others wait for its collectives.
    is_padding: bool

    @property
    def loss_weight(self) -> float:
        """The factor on the loss: 1, or 0 for padding, which must add nothing to the gradient."""
        return 0.0 if self.is_padding else 1.0


@dataclass(frozen=True)
class BatchPlan:
    """Shuffles the examples into steps, and splits a step into each rank's micro-batches."""

    batch_size: int
    accumulation_steps: int = 1
    world_size: int = 1
    seed: int = 0
    max_tokens: int | None = None
    merges: bool = False  # whether a micro-batch may grow past `batch_size`, up to `max_tokens`

    @property
    def global_batch_size(self) -> int:
        """The number of examples in one optimizer step, over all ranks."""
        return self.batch_size * self.accumulation_steps * self.world_size

    def steps_per_epoch(self, examples: int) -> int:
        """Returns the number of steps in an epoch, counting a last step that is not full."""
        return math.ceil(examples / self.global_batch_size)

    def step_indices(self, step: int, examples: int) -> list[int]:
        """Returns the indices of a step's examples, over all ranks.

        An epoch's last step takes the examples that are left, so it may be smaller.
        """
        epoch, within = divmod(step, self.steps_per_epoch(examples))
        start = within * self.global_batch_size
        return list(
            map(int, _shuffled(examples, self.seed, epoch)[start : start + self.global_batch_size])
        )

    def full_step_indices(self, step: int, examples: int) -> list[int]:
        """Returns the indices of a step's examples, filled from the next epoch to a full batch."""
        places = range(step * self.global_batch_size, (step + 1) * self.global_batch_size)
        return [int(_shuffled(examples, self.seed, at // examples)[at % examples]) for at in places]

    def sequential_batches(self, examples: int) -> Iterator[list[int]]:
        """Yields the index of every example once, unshuffled, in batches of the global size."""
        for start in range(0, examples, self.global_batch_size):
            yield list(range(start, min(start + self.global_batch_size, examples)))

    def split_microbatches(
        self, indices: Sequence[int], tokens: Sequence[int], rank: int
    ) -> list[MicroBatch]:
        """Splits a step's examples into micro-batches, and returns those of this rank.

        `tokens` has each example's length. Every rank gets the same number of micro-batches, with
        about the same number of tokens in each.
        """
        budget = self.max_tokens or sum(tokens)
        # An example over the budget is a micro-batch alone, which is then cut into chunks.
        by_count = 1 if self.merges else len(indices) / self.batch_size
        fewest = max(by_count, sum(min(x, budget) for x in tokens) / budget)
        for per_rank in count(math.ceil(fewest / self.world_size)):
            bins, fullest = _balance(indices, tokens, per_rank * self.world_size)
            if fullest <= budget:
                break
        return [
            MicroBatch(members or [indices[0]], not members)
            for members in bins[rank :: self.world_size]
        ]


def _balance(
    indices: Sequence[int], tokens: Sequence[int], size: int
) -> tuple[list[list[int]], int]:
    """Distributes examples over `size` bins, each in the emptiest bin and the longest first.

    It also returns the most tokens in any bin that holds several examples.
    """
    bins: list[list[int]] = [[] for _ in range(size)]
    loads = [(0, bin_index) for bin_index in range(size)]
    for length, index in sorted(zip(tokens, indices, strict=True), reverse=True):
        load, bin_index = loads[0]
        bins[bin_index].append(index)
        heapq.heapreplace(loads, (load + length, bin_index))
    return bins, max((load for load, at in loads if len(bins[at]) > 1), default=0)


@lru_cache(maxsize=4)
def _shuffled(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(examples)

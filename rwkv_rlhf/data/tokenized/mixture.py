"""Draws training examples from several sources in proportion to their weights.

A run's draws form one endless sequence, of which each step takes the next part. How many of the
first n draws come from each source has a closed form, so a step follows from the seed and its
number alone. Each source is read in passes, and is shuffled anew for each pass.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.options.data_sources import SourceOptions

_PASS_STREAM, _STEP_STREAM = 0, 1  # they keep the two kinds of shuffle independent
_MAX_SOURCES_SHOWN = 20  # if they have no weights; a shell may have expanded a glob into many


class Mixture:
    """Weighted sources whose examples are stored one source after another."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        # As decimal fractions, the weights 0.3 and 0.1 give exactly the order that 3 and 1 give.
        exact = [Fraction(str(weight)) for weight in weights]
        self.sizes, self.shares = list(sizes), [weight / sum(exact) for weight in exact]
        self._starts = [0, *accumulate(sizes)]
        self._latest_passes: dict[int, tuple[tuple[int, int], NDArray[np.int64]]] = {}  # by source

    def counts(self, draws: int) -> list[int]:
        """Returns how many of the first `draws` draws come from each source.

        Each source in turn takes its share of the draws that are left, rounded to the nearest. So
        the counts add up to `draws`, and none falls when `draws` grows.
        """
        counts, share_left = [], Fraction(1)
        for share in self.shares:
            counts.append(math.floor(draws * share / share_left + Fraction(1, 2)))
            draws, share_left = draws - counts[-1], share_left - share
        return counts

    def step_indices(self, step: int, batch_size: int, seed: int) -> list[int]:
        """Returns the indices of the `batch_size` examples that all ranks use in `step`."""
        before, after = self.counts(step * batch_size), self.counts((step + 1) * batch_size)
        indices = [
            self._example(source, draw, seed)
            for source in range(len(self.sizes))
            for draw in range(before[source], after[source])
        ]
        # KTO pairs each record with its neighbour, so the sources must not come in blocks.
        _generator(seed, _STEP_STREAM, step).shuffle(indices)
        return indices

    def sample(self, count: int, rng: np.random.Generator) -> list[int]:
        """Returns the indices of `count` independent draws, which are not part of the order."""
        sources = rng.choice(len(self.sizes), count, p=list(map(float, self.shares)))
        return [self._starts[source] + int(rng.integers(self.sizes[source])) for source in sources]

    def draws_per_example(self) -> list[float]:
        """Returns, for each example, how often an epoch draws it on average."""
        total, draws = sum(self.sizes), []
        for size, share in zip(self.sizes, self.shares, strict=True):
            draws += [float(total * share / size)] * size
        return draws

    def _example(self, source: int, draw: int, seed: int) -> int:
        """Returns the index of the example that a source gives at its own draw number `draw`."""
        number, place = divmod(draw, self.sizes[source])
        latest = self._latest_passes.get(source)
        if latest is None or latest[0] != (seed, number):
            order = _generator(seed, _PASS_STREAM, source, number).permutation(self.sizes[source])
            latest = self._latest_passes[source] = ((seed, number), order)
        return self._starts[source] + int(latest[1][place])


def _generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=stream))


def build_mixture(sources: Sequence[SourceOptions], sizes: Sequence[int]) -> Mixture | None:
    """Returns the mixture of sources with these numbers of examples, or None if they are joined.

    Sources are joined if none has a weight, or if there is only one.
    """
    if len(sources) == 1 or all(source.weight is None for source in sources):
        return None
    for source, size in zip(sources, sizes, strict=True):
        if not size:
            raise UserError(
                f"No record of {source.path} is left to train on, so it cannot have its share. "
                "Check it with `rwkv-rlhf data FILE`, or remove it from data.train. If its records "
                "were all held out for validation, give data.val."
            )
    return Mixture(sizes, [source.weight or 1 for source in sources])


def describe_sources(
    sources: Sequence[SourceOptions], sizes: Sequence[int], draws: int, period: str
) -> str:
    """Returns a line for each source, with its share and the passes over it in `draws` draws.

    `period` names those draws for the reader, as in "this run".
    """
    mixture, total = build_mixture(sources, sizes), sum(sizes)
    shares = mixture.shares if mixture else [Fraction(size, total) for size in sizes]
    counts: Sequence[float] = (
        mixture.counts(draws) if mixture else [draws * size / total for size in sizes]
    )
    lines = []
    for source, size, share, count in zip(sources, sizes, shares, counts, strict=True):
        line = f"{source.path}: {size:,} records"
        if size:
            line += f", a share of {float(share):.1%}, {count / size:,.2f} passes in {period}"
        if mixture and count < size:
            line += f", which leaves {size - int(count):,} of them unseen"
        lines.append(f"{line}.")
    if mixture:
        return "\n  ".join(["The sources are mixed by weight:", *lines])
    return "The sources are joined:\n  " + join_first(lines, _MAX_SOURCES_SHOWN, "\n  ")

"""Counts the tokens that forks save in simulated GRPO groups, and the waiting that they add."""

import math

import numpy as np

from benchmarks.common import report
from rwkv_rlhf.packing import PackedBatch, Span, TokenKind, pack, pack_segments, prefix_forest, span


def sampled_groups(rng: np.random.Generator, system: int, median: int) -> list[Span]:
    """Simulates 4 prompts with 8 replies each, whose lengths are log-normal.

    Texts often open alike: each of the first 64 tokens is the likeliest one with probability 0.9.
    """

    def text(median: int, kind: TokenKind) -> Span:
        length = math.ceil(rng.lognormal(math.log(median), 0.5))
        is_likeliest = (rng.random(length) < 0.9) & (np.arange(length) < 64)
        return span(np.where(is_likeliest, 0, rng.integers(1, 1000, length)), kind)

    opening = span(np.ones(system), TokenKind.PROMPT)
    prompts = [text(96, TokenKind.PROMPT) for _ in range(4)]
    return [
        np.concatenate([opening, prompt, text(median, TokenKind.RESPONSE)])
        for prompt in prompts
        for _ in range(8)
    ]


def critical_path(batch: PackedBatch) -> int:
    """Returns the sum of each level's longest segment."""
    return sum(int(batch.segments.table[level, 1].max()) for level in batch.segments.level_slices())


def measure_forks(system: int, median: int, seed: int) -> tuple[float, float, float]:
    """Compares `pack` with taking every fork that saves 16 tokens, over 50 micro-batches.

    It returns the critical path of each, as a multiple of that of unshared rows, and the share of
    the saving in tokens that `pack` keeps.
    """
    rng, paths, tokens = np.random.default_rng(seed), np.zeros(3), np.zeros(3)
    for _ in range(50):
        rows = sampled_groups(rng, system, median)
        unshared = pack_segments(rows, [-1] * len(rows))
        batches = pack(rows), pack_segments(*prefix_forest(rows)), unshared
        paths += [critical_path(batch) for batch in batches]
        tokens += [len(batch.tokens) for batch in batches]
    saved = tokens[2] - tokens
    return paths[0] / paths[2], paths[1] / paths[2], saved[0] / saved[1]


if __name__ == "__main__":
    report(
        "Critical path as a multiple of that of unshared rows",
        ("System prompt", "Median reply", "As packed", "With every fork", "Saving kept"),
        [(x, y, *measure_forks(x, y, seed=2)) for x in (0, 200) for y in (256, 2048)],
    )

"""Measures how often a policy answers correctly: pass@k, majority vote and greedy accuracy."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from statistics import mean

from rwkv_rlhf.evaluation.report import Proportion
from rwkv_rlhf.rewards.answers.math_values import vote_of

Outcomes = Sequence[tuple[str, bool]]
"""The scored replies to one prompt, as (text, is_correct) pairs."""


def pass_at_k(replies: int, correct: int, k: int) -> float:
    """Estimates pass@k: the probability that at least one of k sampled replies is correct.

    This is the unbiased estimator of Chen et al. (2021), from `correct` successes in `replies`.
    """
    return 1 - comb(replies - correct, k) / comb(replies, k)


def majority_vote(outcomes: Outcomes) -> float:
    """Returns 1 if the most common answer among a prompt's replies is correct, and else 0.

    If several answers tie, their correctness is averaged. A reply with no answer has no vote.
    """
    by_answer = defaultdict(list)
    for text, is_correct in outcomes:
        if answer := vote_of(text):
            by_answer[answer].append(is_correct)
    most = max(map(len, by_answer.values()), default=0)
    return mean([float(mean(own)) for own in by_answer.values() if len(own) == most] or [0.0])


def powers_of_two(limit: int) -> list[int]:
    """Returns the powers of two up to `limit`, and `limit` itself: 6 gives [1, 2, 4, 6]."""
    return sorted({*(2**power for power in range(limit.bit_length())), limit})


def correctness(sampled: Sequence[Outcomes], greedy: Sequence[Outcomes]) -> dict[str, Proportion]:
    """Computes pass@k, majority-vote accuracy and greedy accuracy, keyed by name.

    Both arguments have one entry per prompt. Each measure is a mean over the prompts that have
    enough scored replies for it.
    """
    pool, values = max(map(len, sampled)), {}
    counts = [(len(own), sum(is_correct for _, is_correct in own)) for own in sampled]
    for k in powers_of_two(max(pool, 1)):
        values[f"pass@{k}"] = [pass_at_k(n, correct, k) for n, correct in counts if n >= k]
    if pool > 1:
        values["majority"] = [majority_vote(own) for own in sampled if own]
    values["greedy"] = [float(is_correct) for own in greedy for _, is_correct in own]
    return {name: Proportion.of(own) for name, own in values.items() if own}

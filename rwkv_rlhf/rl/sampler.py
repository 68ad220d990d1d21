"""Generates and scores a group of replies to each prompt. Each rank does its part."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.decoding.requests import sample_seeds
from rwkv_rlhf.rewards.group import Group
from rwkv_rlhf.rewards.source import StepRewards
from rwkv_rlhf.rewards.weighted import Scores

Scorer = Callable[[Iterator[tuple[int, Group]]], Scores]


@dataclass
class ScoredGroup:
    """A prompt's replies. A score is NaN where there is none."""

    group: Group
    scores: Tensor  # [samples]: the reward, before any penalty
    parts: Tensor  # [samples, sources]
    extras: list[dict[str, Any]]  # what a reward function logged of each
    step_rewards: list[StepRewards]  # of each


@dataclass
class Samples:
    """Of some prompts. All ranks hold all groups."""

    groups: list[ScoredGroup] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)  # as this rank's sources logged
    generation_seconds: float = 0.0
    scoring_seconds: float = 0.0  # once generation had ended


def sample_groups(
    prompts: Sequence[Example],
    seeds: Sequence[Sequence[int]],
    samples_per_prompt: int,
    generate: Callable[[Sequence[Request]], Iterator[Request]],
    score: Scorer | None,
    rank: int,
    world_size: int,
) -> Samples:
    """A prompt's replies follow from its seed. All ranks must pass the same prompts."""
    result, start = Samples(), perf_counter()
    records = [prompt.record for prompt in prompts if prompt.record]
    indices = {
        Request(
            prompts[index].prompt[:, 0].tolist(),
            sample_seeds(seeds[index], samples_per_prompt),
            records[index].prompt,
            columns=records[index].columns,
        ): index
        for index in range(rank, len(prompts), world_size)
    }

    def as_group(request: Request) -> Group:
        return Group(records[indices[request]], request.replies, request.tokens)

    def finished_groups() -> Iterator[tuple[int, Group]]:
        for request in generate(list(indices)):
            yield indices[request], as_group(request)
        result.generation_seconds = perf_counter() - start

    local: list[ScoredGroup] | str
    finished = finished_groups()
    try:
        scores = score(finished) if score else None
        deque(finished, maxlen=0)
        local = _with_scores(list(map(as_group, indices)), scores, samples_per_prompt)
        result.metrics = scores.metrics if scores else []
    except RewardError as error:  # the other ranks must hear of it, or they would wait
        local = str(error)
        with suppress(RewardError):
            deque(finished, maxlen=0)  # with sharded weights, they need this one to keep pace
    by_rank: list[Any] = all_gather_object(local)
    for problem in by_rank:
        if isinstance(problem, str):
            raise RewardError(problem)
    result.groups = [by_rank[at % world_size][at // world_size] for at in range(len(prompts))]
    result.scoring_seconds = perf_counter() - start - result.generation_seconds
    return result


def _with_scores(groups: list[Group], scores: Scores | None, samples: int) -> list[ScoredGroup]:
    if not scores:
        replies = len(groups) * samples
        scores = Scores(torch.zeros(replies), torch.zeros(replies, 0))
        scores.extras, scores.step_rewards = [{}] * replies, [[]] * replies
    rows = (slice(start, start + samples) for start in range(0, len(scores.total), samples))
    return [
        ScoredGroup(
            group,
            scores.total[own].clone(),
            scores.parts[own].clone(),
            scores.extras[own],
            scores.step_rewards[own],
        )
        for group, own in zip(groups, rows, strict=True)
    ]

"""Generates and scores a group of replies to each prompt. The ranks split the prompts."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.generation import Request

Scorer = Callable[[Iterator[tuple[int, Request]]], None]
"""Sets the score of each reply. It is given the requests, with their indices, as they finish."""


def sample_replies(
    requests: Sequence[Request],
    generate: Callable[[Sequence[Request]], Iterator[Request]],
    score: Scorer | None,
    rank: int,
    world_size: int,
    seconds: Counter[str],
) -> list[Request]:
    """Returns all requests with their replies, on every rank. All ranks pass the same requests.

    The time spent generating is added to `seconds["sample"]`, and the time that scoring took
    after that to `seconds["score"]`.
    """
    indices = {requests[index]: index for index in range(rank, len(requests), world_size)}
    start = generated = perf_counter()

    def finished_requests() -> Iterator[tuple[int, Request]]:
        nonlocal generated
        for request in generate(list(indices)):
            yield indices[request], request
        generated = perf_counter()

    local: list[Request] | str = list(indices)
    finished = finished_requests()
    try:
        if score:
            score(finished)
        deque(finished, maxlen=0)
    except RewardError as error:  # tell the other ranks, or they would wait for ever
        local = str(error)
        with suppress(RewardError):
            deque(finished, maxlen=0)  # sharded weights need every rank to keep decoding
    by_rank: list[Any] = all_gather_object(local)
    for problem in by_rank:
        if isinstance(problem, str):
            raise RewardError(problem)
    seconds.update({"sample": generated - start, "score": perf_counter() - generated})
    return [by_rank[at % world_size][at // world_size] for at in range(len(requests))]

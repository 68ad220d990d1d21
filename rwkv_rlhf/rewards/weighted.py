"""Combines several reward sources into one reward, by a weighted sum."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.requests import Reply, Request, Score
from rwkv_rlhf.generation.replies import without_reasoning
from rwkv_rlhf.models.parameters import on_device
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.call import SourceCall
from rwkv_rlhf.rewards.factory import build_sources
from rwkv_rlhf.rewards.source import CallContext, TrainerState
from rwkv_rlhf.rewards.timeout import TimeLimit
from rwkv_rlhf.text import Tokenizer
from rwkv_rlhf.tools import Toolset


class WeightedReward:
    """Scores replies with all configured reward sources, and sums the results by weight.

    A source that returns None for a reply is left out of that reply's sum. If all do, the total is
    NaN. Scoring raises RewardError if a source fails.
    """

    def __init__(
        self,
        options: RewardOptions,
        columns: Sequence[str],
        trusted: bool = False,
        toolset: Toolset | None = None,
        with_environment: bool = True,
    ) -> None:
        self.sources = build_sources(options, columns, trusted, toolset, with_environment)
        if not self.sources:
            raise UserError(
                "Name a reward: --reward.model DIR, --reward.function file.py:name, --reward.url "
                "or --reward.judge.url."
            )
        self.strip_reasoning, self.offload = options.strip_reasoning, options.offload
        self._options, self._device = options, torch.device("cpu")
        self._time_limits = [TimeLimit(source.timeout) for source in self.sources]
        self.weights = options.weights or [1.0] * len(self.sources)
        if len(self.weights) != len(self.sources) or not all(map(math.isfinite, self.weights)):
            raise UserError(
                f"reward.weights must be {len(self.sources)} number(s), one for each source."
            )
        self.names: list[str] = []  # of the sources, for metrics
        for number, source in enumerate(self.sources, 1):
            name = metric_name(source.short_name)
            self.names.append(f"{name}_{number}" if name in self.names else name)

    def __call__(self, requests: Sequence[Request], tokenizer: Tokenizer | None = None) -> Tensor:
        """Scores the replies, and returns their total rewards: [replies], with NaN if unscored.

        `tokenizer` is the policy's. Only reward servers and per-step rewards need it.
        """
        self.score_as_they_come(enumerate(requests), tokenizer)
        return torch.tensor([score.total for request in requests for score in request.scores])

    def score_as_they_come(
        self,
        numbered_requests: Iterable[tuple[int, Request]],
        tokenizer: Tokenizer | None,
        trainer_state: TrainerState | None = None,
    ) -> list[tuple[str, float]]:
        """Sets each reply's `score`, and returns the metrics that the sources have logged.

        Requests may come in any order. A source that can overlap with generation starts on each
        request as it comes, and the others get all requests at the end, in order of their numbers.
        """
        requests: dict[int, Request] = {}
        calls: dict[int, dict[int, SourceCall]] = defaultdict(dict)  # by source, and first request

        def start(index: int, own: list[Request]) -> SourceCall:
            source = self.sources[index]
            if self.strip_reasoning and not source.reads_reasoning:
                own = list(map(without_reasoning, own))
            replies = sum(len(request.replies) for request in own)
            context = CallContext(trainer_state or TrainerState(), tokenizer, replies)
            with (
                torch.autocast(self._device.type, enabled=False),
                on_device(source.models if self.offload else (), self._device),
            ):
                call = SourceCall(source, own, context, self._time_limits[index])
            cleanup.callback(call.cancel)
            return call

        with ExitStack() as cleanup:
            for number, request in numbered_requests:
                requests[number] = request
                for index, source in enumerate(self.sources):
                    if source.overlaps_generation:
                        calls[index][number] = start(index, [request])
            for index, source in enumerate(self.sources):
                if requests and not source.overlaps_generation:
                    calls[index][0] = start(
                        index, [requests[number] for number in sorted(requests)]
                    )
            by_source = [sorted(calls[index].items()) for index in range(len(self.sources))]
            replies = [reply for number in sorted(requests) for reply in requests[number].replies]
            return self._add_up(replies, [[call for _, call in own] for own in by_source])

    def identity(self) -> list[Any]:
        """Returns the options and digests that determine the scores, to detect a changed reward.

        Models and functions are identified by their content, not by their path.
        """
        values = self._options.deciding_values()
        del values["reward.model"], values["reward.function"]
        return [values, [[source.short_name, source.digest()] for source in self.sources]]

    def check_records(self, records: Callable[[], Iterable[Record]]) -> None:
        """Raises UserError for prompts that a source could not score, before any is sampled."""
        for source in self.sources:
            source.check_records(records())

    def shorten_timeouts(self, seconds: float) -> None:
        """Limits every source except the models to `seconds` per call, including a running call."""
        for source, limit in zip(self.sources, self._time_limits, strict=True):
            if not source.models:
                limit.shorten(seconds)

    def to(self, device: torch.device, dtype: torch.dtype | str) -> None:
        """Moves the sources' models to the device. With `offload`, they go there only to score."""
        self._device = device
        for source in self.sources:
            source.to(device, dtype, quantization=self._options.quantization, offload=self.offload)

    def _add_up(
        self, replies: Sequence[Reply], calls_by_source: Sequence[Sequence[SourceCall]]
    ) -> list[tuple[str, float]]:
        values = [[x for call in calls for x in call.values()] for calls in calls_by_source]
        parts = torch.tensor(values, dtype=torch.float32).T
        totals = (torch.tensor(self.weights) * parts).nansum(1)
        totals = totals.masked_fill(parts.isnan().all(1), math.nan)
        scores, metrics = list(map(Score, totals.tolist(), parts.tolist())), []
        for reply, score in zip(replies, scores, strict=True):
            reply.score = score
        for weight, calls in zip(self.weights, calls_by_source, strict=True):
            first = 0
            for context in (call.context for call in calls):
                metrics += [(metric_name(name), value) for name, value in context.metrics]
                for column, cells in context.extras.items():
                    for score, cell in zip(scores[first:], cells, strict=False):
                        score.extras[column] = json.loads(
                            json.dumps(cell, default=str, skipkeys=True)
                        )
                for score, rewards in zip(scores[first:], context.step_rewards, strict=False):
                    score.step_rewards += [(at, weight * x) for at, x in rewards]
                first += context.num_replies
        return metrics


def metric_name(name: str) -> str:
    """Replaces with `_` each character that some logger would reject in a metric's name."""
    return re.sub(r"[^\w./-]", "_", name)

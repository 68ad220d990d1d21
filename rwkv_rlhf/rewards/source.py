"""What a source of reward is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Request
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.support.imports import import_function, source_digest
from rwkv_rlhf.text import Tokenizer

StepRewards = list[tuple[int, float]]  # parts of a reply's score, by the token that has earned each


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read. 0 outside training."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True


@dataclass
class CallContext:
    """Of one call of a source, with what it has logged."""

    trainer_state: TrainerState
    tokenizer: Tokenizer | None  # the policy's
    num_replies: int
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    step_rewards: list[StepRewards] = field(default_factory=list)  # for each reply, or for none

    def log_metric(self, name: str, value: float) -> None:
        """Its values are averaged."""
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """A value for each reply, which `samples.jsonl` shows beside it."""
        if len(values := list(values)) != self.num_replies:
            raise ValueError(f"log_extra got {len(values)} values for {self.num_replies} replies")
        self.extras[str(column)] = values


class RewardSource(ABC):
    """A reward model, a classifier, a function, a server or a judge."""

    name: str  # as the user gave it
    short_name: str  # for metrics
    models: Sequence[nn.Module] = ()
    overlaps_generation = (
        False  # whether it can be called for one request, and returns an awaitable
    )
    reads_reasoning = False  # even with `reward.strip_reasoning`
    timeout: float | None = None  # `reward.timeout`, where it applies

    @abstractmethod
    def __call__(self, requests: Sequence[Request], context: CallContext) -> Any:
        """Should be a number for each reply, or None where it has no opinion; or await those."""

    def digest(self) -> str:
        """Returns a text that changes with its weights or its code."""
        return " ".join(map(weights_digest, self.models))

    def check_records(self, records: Iterable[Record]) -> None:  # noqa: B027
        """Raises UserError, before any reply is sampled, for prompts that it could not score."""

    def to(self, device: torch.device, dtype: torch.dtype) -> None:  # noqa: B027
        """Moves any model to where training runs."""

    def describe_place(self, error: BaseException) -> str:
        """A sentence on where it was when that interrupted it, or nothing."""
        return ""


class EnvironmentReward(RewardSource):
    """What the environment gave each episode."""

    name = short_name = "environment"

    def __init__(self, spec: str) -> None:
        self._spec = spec

    def digest(self) -> str:
        return source_digest(import_function(self._spec))

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[float | None]:
        return [getattr(reply, "reward", None) for request in requests for reply in request.replies]


def folder_name(source: str) -> str:
    """The part of a model's path or hub id that tells it from others."""
    parts = [part for part in source.split("/") if part not in ("", "final")]
    return parts[-1] if parts else "model"

"""The `RewardSource` interface, and the context that is passed to each call of a source."""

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

StepRewards = list[tuple[int, float]]  # a reply's score, split into (token index, reward) pairs


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' `TrainerState` that reward functions read.

    Outside training, the counters are 0.
    """

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    is_world_process_zero: bool = True


@dataclass
class CallContext:
    """Passes the training state to one call of a reward source, and collects what it logs."""

    trainer_state: TrainerState
    tokenizer: Tokenizer | None  # the policy's
    num_replies: int
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    step_rewards: list[StepRewards] = field(default_factory=list)  # one per reply, or empty

    def log_metric(self, name: str, value: float) -> None:
        """Logs a scalar metric. Values that are logged under the same name are averaged."""
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        """Logs one value per reply, which `samples.jsonl` shows beside that reply as `column`."""
        if len(values := list(values)) != self.num_replies:
            raise ValueError(f"log_extra got {len(values)} values for {self.num_replies} replies")
        self.extras[str(column)] = values


class RewardSource(ABC):
    """Base class of all that scores replies: reward models, functions, servers and judges."""

    name: str  # as the user gave it
    short_name: str  # for metrics
    models: Sequence[nn.Module] = ()
    # If true, the source is async, and is called per request while generation continues.
    overlaps_generation = False
    reads_reasoning = False  # if true, `reward.strip_reasoning` does not apply to this source
    timeout: float | None = None  # `reward.timeout`, where it applies

    @abstractmethod
    def __call__(self, requests: Sequence[Request], context: CallContext) -> Any:
        """Returns one number per reply, or None for a reply that this source does not score.

        An async source returns an awaitable of that list.
        """

    def digest(self) -> str:
        """Returns a fingerprint that changes whenever the source's weights or code change."""
        return " ".join(map(weights_digest, self.models))

    def check_records(self, records: Iterable[Record]) -> None:  # noqa: B027
        """Raises UserError, before any sampling, if this source cannot score these prompts."""

    def to(self, device: torch.device, dtype: torch.dtype | str, **options: Any) -> None:  # noqa: B027
        """Moves the source's models, if it has any, as `place_frozen` does with these options."""

    def describe_place(self, error: BaseException) -> str:
        """Returns a sentence with the file and line where `error` interrupted the user's code.

        Returns an empty string if the place is unknown.
        """
        return ""


class EnvironmentReward(RewardSource):
    """A reward source that returns the reward that the environment gave each episode."""

    name = short_name = "environment"

    def __init__(self, spec: str) -> None:
        self._spec = spec

    def digest(self) -> str:
        return source_digest(import_function(self._spec))

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[float | None]:
        return [getattr(reply, "reward", None) for request in requests for reply in request.replies]

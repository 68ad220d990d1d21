"""What a source of reward is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Reply


class Group(NamedTuple):
    """A prompt's replies, as a source of reward is given them."""

    record: Record
    texts: list[str]
    replies: list[Reply]


class RewardSource(ABC):
    """A reward model, a classifier or a function."""

    name: str  # as the user gave it

    @abstractmethod
    def __call__(self, groups: Sequence[Group]) -> Any:
        """Should be a number for each reply, or None where it has no opinion."""

    @abstractmethod
    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves any model to where training runs."""

"""What a source of reward is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Reply


class Group(NamedTuple):
    """A prompt's replies, as a source of reward is given them."""

    record: Record
    replies: list[Reply]

    @property
    def texts(self) -> list[str]:
        """Of the replies."""
        return [reply.text for reply in self.replies]


class RewardSource(ABC):
    """A reward model, a classifier or a function."""

    name: str  # as the user gave it
    models: Sequence[nn.Module] = ()

    @abstractmethod
    def __call__(self, groups: Sequence[Group]) -> Any:
        """Should be a number for each reply, or None where it has no opinion."""

    @abstractmethod
    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves any model to where training runs."""

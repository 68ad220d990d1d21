"""What a source of reward is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from rwkv_rlhf.tasks.rollout import Group


class RewardSource(ABC):
    name: str  # as the user gave it

    @abstractmethod
    def __call__(self, groups: Sequence[Group]) -> Any:
        """Should be a number for each reply, or None where it has no opinion."""

    @abstractmethod
    def to(self, device: torch.device, dtype: torch.dtype) -> None: ...

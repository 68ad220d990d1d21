"""The options of `rwkv-rlhf grpo`."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.options.online import OnlineOptions, OnlineRunOptions
from rwkv_rlhf.options.ranges import ranged


@dataclass(frozen=True, kw_only=True)
class GRPOOptions(OnlineOptions):
    """GRPO. An iteration takes batch_size prompts for each device and micro-batch."""

    samples: int = ranged(8, 2)
    """Replies to each prompt, which are compared with each other."""
    epochs: int = ranged(1, 1)
    """Epochs of updates on an iteration's replies."""
    method: Literal["grpo", "rloo"] = "grpo"
    """grpo divides by the group's std and adds the KL to the loss; rloo takes it off the reward."""


@dataclass(frozen=True, kw_only=True)
class GRPORunOptions(OnlineRunOptions):
    """Train a language model against a reward, with GRPO or RLOO."""

    grpo: GRPOOptions = field(default_factory=GRPOOptions)

    @property
    def algorithm_options(self) -> OnlineOptions:
        """The group of this method's own options."""
        return self.grpo

"""The options of reward models."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.ranges import check_ranges, ranged
from rwkv_rlhf.options.run import RunOptions, Schedule

Padding = Literal["skip", "embed"]


@dataclass(kw_only=True)
class RewardLossOptions:
    """The reward model."""

    padding: Padding | None = None
    """skip never computes padding; embed pads to data.max_length. Unset: as the base, or skip."""
    margin: float = ranged(0.0, 0)
    """The lead that the chosen response should have, added to any margin in the data."""
    centering: float = ranged(0.0, 0)
    """Weight of a penalty that keeps rewards around zero. 0.01 is usual."""
    ranking: Literal["pairs", "plackett_luce"] = "pairs"
    """The loss on more than two responses. A record with a tie or a margin uses its pairs."""
    length_penalty: float = ranged(0.0, 0)
    """Weight of the squared correlation of reward and length, within a pass."""
    heads: int | None = ranged(None, 1)
    """Heads that each learn from their own half of the data. Unset: as the base, or 1."""


@dataclass(kw_only=True)
class RewardRunOptions(RunOptions):
    """Train a reward model on preferences."""

    command = "rm"

    rm: RewardLossOptions = field(default_factory=RewardLossOptions)


@dataclass(kw_only=True)
class RewardConfig:
    """The settings of a `RewardModel`. Those of the optimizer apply under your own Trainer."""

    padding: Padding = "skip"
    """skip reads the reward at the last real token; embed computes padding, and reads the last."""
    max_length: int | None = ranged(None, 4)
    """The length that `score` pads to, with padding="embed"."""
    heads: int = ranged(1, 1)
    """More than one make an ensemble, whose mean is the reward."""
    margin: float = ranged(0.0, 0)
    centering: float = ranged(0.0, 0)
    lr_init: float = ranged(1e-5, 0)
    betas: tuple[float, float] = ranged((0.9, 0.99), 0, 0.999999)
    adam_eps: float = ranged(1e-8, 0, exclusive=True)
    weight_decay: float = ranged(0.0, 0)
    layerwise_lr: bool = True
    my_pile_stage: int = 0
    schedule: Schedule = "constant"
    warmup: float = ranged(0.0, 0)
    """Below 1, a share of the run. From 1 up, a number of steps."""

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.padding not in ("skip", "embed"):
            raise UserError(f"padding must be skip or embed, and is {self.padding!r}.")
        if self.schedule not in ("cosine", "linear", "constant"):
            raise UserError(f"schedule must be cosine, linear or constant, not {self.schedule!r}.")

"""The settings of a `RewardModel`. Users' pickles name this module, so it cannot move."""

from dataclasses import dataclass
from typing import Literal

from rwkv_rlhf.options.run import Schedule
from rwkv_rlhf.options.validation import Betas, check_values, ranged

Padding = Literal["skip", "embed"]
StepAggregation = Literal["min", "product", "last", "mean"]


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
    lr_final: float | None = ranged(None, 0)
    """Where the schedule ends, which is then cosine unless set to linear. Unset: 0."""
    betas: Betas = (0.9, 0.99)
    adam_eps: float = ranged(1e-8, 0, exclusive=True)
    weight_decay: float = ranged(0.0, 0)
    layerwise_lr: bool = True
    my_pile_stage: int = 0
    schedule: Schedule = "constant"
    warmup: float = ranged(0.0, 0)
    """Below 1, a fraction of the run. From 1 up, a number of steps."""

    def __post_init__(self) -> None:
        check_values(self)

"""The settings of a `RewardModel`. Users' pickles name this module, so it cannot move."""

from dataclasses import dataclass
from typing import Literal

from rwkv_rlhf.options.run import Schedule
from rwkv_rlhf.options.validation import Betas, check_values, ranged

Padding = Literal["skip", "embed"]
StepAggregation = Literal["min", "product", "last", "mean"]


@dataclass(kw_only=True)
class RewardConfig:
    """The settings of a `RewardModel`.

    The optimizer settings apply only when you train the model with your own Lightning Trainer.
    """

    padding: Padding = "skip"
    """How padding is treated. "skip" never computes it, and reads the reward at the last real
    token. "embed" gives it a learned embedding, and reads the reward at the last position."""
    max_length: int | None = ranged(None, 4)
    """Length, in tokens, to which `RewardModel.score` pads its inputs if padding is "embed"."""
    heads: int = ranged(1, 1)
    """Number of reward heads. Several heads form an ensemble, whose mean is the reward."""
    margin: float = ranged(0.0, 0)
    centering: float = ranged(0.0, 0)
    lr_init: float = ranged(1e-5, 0)
    lr_final: float | None = ranged(None, 0)
    """Learning rate at the end of the schedule. If it is set, the schedule is cosine unless
    `schedule` is "linear". If unset, a decaying schedule ends at 0."""
    betas: Betas = (0.9, 0.99)
    adam_eps: float = ranged(1e-8, 0, exclusive=True)
    weight_decay: float = ranged(0.0, 0)
    layerwise_lr: bool = True
    my_pile_stage: int = 0
    schedule: Schedule = "constant"
    warmup: float = ranged(0.0, 0)
    """Length of the learning rate warm-up: a fraction of the run if below 1, else in steps."""

    def __post_init__(self) -> None:
        check_values(self)

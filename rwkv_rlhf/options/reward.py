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
    """Margin in the Bradley-Terry loss, -log sigmoid(chosen - rejected - margin)."""
    centering: float = ranged(0.0, 0)
    """Coefficient of the penalty (chosen + rejected)^2, which keeps rewards near 0."""
    lr_init: float = ranged(1e-5, 0)
    """Peak learning rate."""
    lr_final: float | None = ranged(None, 0)
    """Learning rate at the end of the schedule. If it is set, the schedule is cosine unless
    `schedule` is "linear". If unset, a decaying schedule ends at 0."""
    betas: Betas = (0.9, 0.99)
    """Adam's beta1 and beta2."""
    adam_eps: float = ranged(1e-8, 0, exclusive=True)
    """Adam's epsilon."""
    weight_decay: float = ranged(0.0, 0)
    """Weight decay, which applies only to weight matrices."""
    layerwise_lr: bool = True
    """Whether to use RWKV-LM's higher learning rates for the decay and bonus parameters."""
    my_pile_stage: int = 0
    """RWKV-LM's option of the same name. At 2, `layerwise_lr` uses 5 times the learning rate."""
    schedule: Schedule = "constant"
    """Shape of the learning rate schedule after the warm-up."""
    warmup: float = ranged(0.0, 0)
    """Length of the learning rate warm-up: a fraction of the run if below 1, else in steps."""

    def __post_init__(self) -> None:
        check_values(self)

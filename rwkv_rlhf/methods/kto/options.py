"""The options of `rwkv-rlhf kto`."""

from dataclasses import dataclass, field

from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class KTOOptions:
    """KTO, which learns from single replies that are labelled good or bad."""

    beta: float = ranged(0.1, 0, exclusive=True)
    """Scale of the implicit rewards. A higher beta keeps the policy closer to the reference."""
    desirable_weight: float = ranged(1.0, 0)
    """Weight of the loss on replies labelled good. Raise it if they are the rarer class."""
    undesirable_weight: float = ranged(1.0, 0)
    """Weight of the loss on replies labelled bad. Raise it if they are the rarer class."""


@dataclass(frozen=True, kw_only=True)
class KTORunOptions(RunOptions):
    """Train a language model on thumbs up and down, with KTO."""

    pretrained_lr = 1e-6

    kto: KTOOptions = field(default_factory=KTOOptions)

    @property
    def needs_reference_model(self) -> bool:
        """Returns True, since KTO's reference log-probabilities cannot all be cached.

        Its KL estimate uses mismatched pairs of prompts and replies, which change in every step.
        """
        return True

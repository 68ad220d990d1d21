"""The options of `rwkv-rlhf kto`."""

from dataclasses import dataclass, field

from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class KTOOptions:
    """Learning from replies that are each good or bad."""

    beta: float = ranged(0.1, 0, exclusive=True)
    """The scale of the rewards. A higher one keeps the policy nearer to the reference model."""
    desirable_weight: float = ranged(1.0, 0)
    """Of a good reply's loss."""
    undesirable_weight: float = ranged(1.0, 0)
    """Of a bad reply's loss."""


@dataclass(frozen=True, kw_only=True)
class KTORunOptions(RunOptions):
    """Train a language model on thumbs up and down, with KTO."""

    pretrained_lr = 1e-6

    kto: KTOOptions = field(default_factory=KTOOptions)

    @property
    def needs_reference_model(self) -> bool:
        """The KL's estimate pairs other prompts and replies in each step, so none is cached."""
        return True

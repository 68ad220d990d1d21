"""The options of `rwkv-rlhf rm`."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.ranges import ranged
from rwkv_rlhf.options.reward import Padding
from rwkv_rlhf.options.run import RunOptions


@dataclass(frozen=True, kw_only=True)
class RewardModelingOptions:
    """The reward model."""

    padding: Padding | None = None
    """skip never computes padding; embed pads to data.max_length. Unset: as the base, or skip."""
    margin: float = ranged(0.0, 0)
    """The margin of the Bradley-Terry loss, added to any margin in the data."""
    centering: float = ranged(0.0, 0)
    """Weight of a penalty that keeps rewards around zero. 0.01 is usual."""
    ranking: Literal["pairs", "plackett_luce"] = "pairs"
    """The loss on more than two responses. A record with a tie or a margin uses its pairs."""
    length_penalty: float = ranged(0.0, 0)
    """Weight of the squared correlation of reward and length, within a micro-batch."""
    heads: int | None = ranged(None, 1)
    """Heads that each learn from their own half of the data. Unset: as the base, or 1."""


@dataclass(frozen=True, kw_only=True)
class RewardRunOptions(RunOptions):
    """Train a reward model on preferences."""

    rm: RewardModelingOptions = field(default_factory=RewardModelingOptions)

    @property
    def loss_depends_on_microbatches(self) -> bool:
        """The correlation with length is taken within each."""
        return self.rm.length_penalty > 0

    def check(self) -> None:
        """Refuses two objectives at once."""
        if self.loss and self.rm.ranking != "pairs":
            raise UserError("A custom loss is given pairs. Set rm.ranking to pairs.")

"""The options of `rwkv-rlhf rm`."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.reward import Padding, StepAggregation
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged

_OPTIONS_OF = {
    "preferences": ("margin", "centering", "ranking", "length_penalty"),
    "ratings": ("attributes", "attribute_weights"),
    "steps": ("step_separator", "step_aggregation", "stop_at_first_error"),
}


@dataclass(frozen=True, kw_only=True)
class RewardModelingOptions:
    """The reward model."""

    objective: Literal["preferences", "ratings", "steps"] | None = None
    """Bradley-Terry, regression, or a process reward model. Unset: as the data suggests."""
    attributes: list[str] = field(default_factory=list)
    """The columns with ratings to learn. score and thumbs are found under any usual name."""
    attribute_weights: dict[str, float] = field(default_factory=dict)
    """The reward is the ratings' sum with these, as {helpful: 1, verbose: -0.3}. Unset: all 1."""
    step_separator: str | None = None
    """What ends a step, and so splits a reply that is scored. Unset: as the base, or a newline."""
    step_aggregation: StepAggregation = "min"
    """How the steps' probabilities of being correct become a whole reply's score."""
    stop_at_first_error: bool = False
    """Learn nothing from the steps that follow a wrong one."""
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
    """Train a reward model on preferences, ratings or labelled steps."""

    rm: RewardModelingOptions = field(default_factory=RewardModelingOptions)

    @property
    def loss_depends_on_microbatches(self) -> bool:
        """The correlation with length is taken within each."""
        return self.rm.length_penalty > 0

    def check(self) -> None:
        """Refuses two objectives at once."""
        if self.loss and self.rm.ranking != "pairs":
            raise UserError("A custom loss is given pairs. Set rm.ranking to pairs.")
        if self.rm.step_separator == "":
            raise UserError("rm.step_separator cannot be empty.")
        if len(set(self.rm.attributes)) < len(self.rm.attributes):
            raise UserError("rm.attributes names an attribute twice.")
        if self.rm.objective:
            self._check_objective()

    def _check_objective(self) -> None:
        rm, defaults = self.rm, RewardModelingOptions()
        unfit = [
            (name, objective)
            for objective, names in _OPTIONS_OF.items()
            for name in names
            if getattr(rm, name) != getattr(defaults, name)
        ]
        unfit += [("heads", "preferences")] if (rm.heads or 1) > 1 else []
        unfit += [("padding", "preferences")] if rm.padding == "embed" else []
        for name, objective in unfit:
            if objective != rm.objective:
                raise UserError(
                    f"rm.{name} is for {objective}, and this run learns from {rm.objective}. "
                    "Leave it unset, or set rm.objective."
                )

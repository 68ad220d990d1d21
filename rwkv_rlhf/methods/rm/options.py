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
    """What the reward model learns from: preferences (Bradley-Terry loss), ratings (regression), or
    labelled steps (a process reward model). If unset, it is inferred from the data."""
    attributes: list[str] = field(default_factory=list)
    """Columns of ratings that the reward model learns to predict, with one output each. The names
    score and thumbs also match the other usual names of such columns."""
    attribute_weights: dict[str, float] = field(default_factory=dict)
    """Weights that combine the predicted ratings into one reward, such as {helpful: 1, verbose:
    -0.3}. If unset, all weights are 1."""
    step_separator: str | None = None
    """String that ends a reasoning step, at which a process reward model splits the replies that it
    scores. If unset, it is the base model's separator, or else a newline."""
    step_aggregation: StepAggregation = "min"
    """How a process reward model combines its steps' probabilities of being correct into one score
    for the whole reply."""
    stop_at_first_error: bool = False
    """Whether a process reward model's loss ignores all steps after the first wrong step."""
    padding: Padding | None = None
    """How padding is treated. skip never computes it, and reads the reward at the last real token.
    embed pads to data.max_length with a learned embedding, and reads the reward at the last
    position. If unset, it is the base model's setting, or else skip."""
    margin: float = ranged(0.0, 0)
    """Margin m in the Bradley-Terry loss, -log sigmoid(r_chosen - r_rejected - m). It is added to
    any margin in the data."""
    centering: float = ranged(0.0, 0)
    """Coefficient of an auxiliary loss that keeps the rewards centred on zero (TRL's
    center_rewards_coefficient). 0.01 is a usual value."""
    ranking: Literal["pairs", "plackett_luce"] = "pairs"
    """Loss for a record that ranks more than two responses: Bradley-Terry on its pairs, or the
    Plackett-Luce likelihood of the ranking. A record with a tie or a margin always uses pairs."""
    length_penalty: float = ranged(0.0, 0)
    """Coefficient of a penalty against length bias: the squared correlation between reward and
    response length within a micro-batch."""
    heads: int | None = ranged(None, 1)
    """Number of reward heads. Several form an ensemble, in which each head is trained on its own
    random half of the data. If unset, it is the base model's number, or else 1."""


@dataclass(frozen=True, kw_only=True)
class RewardRunOptions(RunOptions):
    """Train a reward model on preferences, ratings or labelled steps."""

    rm: RewardModelingOptions = field(default_factory=RewardModelingOptions)

    @property
    def loss_depends_on_microbatches(self) -> bool:
        """Returns whether `rm.length_penalty` is on, which is computed within each micro-batch."""
        return self.rm.length_penalty > 0

    def check(self) -> None:
        """Raises UserError for invalid `rm` options, or options of a different objective."""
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

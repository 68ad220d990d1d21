"""The options that the online methods, such as PPO and GRPO, share."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.generation import RolloutEngineOptions, SamplingOptions
from rwkv_rlhf.options.ranges import ranged
from rwkv_rlhf.options.run import RunOptions


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """What scores a reply. Several sources are added up."""

    model: list[str] = field(default_factory=list)
    """A reward model's folder or hub id, or a Hugging Face sequence classifier's."""
    function: list[str] = field(default_factory=list)
    """file.py:name or module:name, called as f(prompts=, completions=, **columns)."""
    weights: list[float] | None = None
    """One for each source, models first. Unset: all 1."""
    normalize: bool = True
    """Standardise our reward models by their validation mean and standard deviation."""
    ensemble: Literal["min", "mean_less_spread", "mean"] | None = None
    """Join all heads of all our reward models into one source. Unset: each model is a source."""
    strip_reasoning: bool = False
    """Show reward models only the answer after </think>. Functions get the whole reply."""
    timeout: float | None = ranged(None, 0, exclusive=True)
    """Seconds that one call of a function may take. Past them, the run saves and stops."""
    label: str | None = None
    """The class whose log-odds are a classifier's reward. Unset: its only one, or positive."""
    offload: bool = False
    """Keep reward models in the host's memory, and copy them to the GPU only to score."""


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    """What the `ppo` and `grpo` groups both have."""

    iterations: int | None = ranged(None, 0)
    """Rounds of sampling and learning. Unset: by trainer.max_steps or trainer.max_epochs."""
    samples: int = ranged(1, 1)
    """Replies to each prompt."""
    epochs: int = ranged(4, 1)
    """Epochs of updates on an iteration's replies."""
    minibatches: int = ranged(1, 1)
    """Optimizer updates in each of those epochs."""
    clip: float = ranged(0.2, 0, exclusive=True)
    """How far a token's probability ratio may leave 1 before it stops gaining."""
    kl_coef: float = ranged(0.05, 0)
    """The weight of the KL penalty, for each nat from the reference model."""
    max_kl: float | None = ranged(100.0, 0, exclusive=True)
    """Stop, and keep the last good weights, when a reply's mean KL passes this many nats."""
    no_stop_penalty: float = ranged(1.0, 0)
    """Subtracted from the score of a reply that never stops."""


@dataclass(frozen=True, kw_only=True)
class OnlineRunOptions(RunOptions):
    """A run that learns from its own replies."""

    input_options = (*RunOptions.input_options, "reward.model", "reward.function")
    pretrained_lr = 3e-6

    reward: RewardOptions = field(default_factory=RewardOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    generation: RolloutEngineOptions = field(default_factory=RolloutEngineOptions)

    @property
    def algorithm_options(self) -> OnlineOptions:
        """The group of the method's own options."""
        raise NotImplementedError

    @property
    def minibatches(self) -> int:
        """The optimizer updates that share an iteration's prompts."""
        return self.algorithm_options.minibatches

    @property
    def thinking(self) -> bool | None:
        """`sampling.thinking`."""
        return self.sampling.thinking

    @property
    def step_limit(self) -> int | None:
        """The method's `iterations`."""
        return self.algorithm_options.iterations

    def check(self) -> None:
        """Refuses lengths that leave no tokens for a prompt."""
        if self.data.max_length - self.sampling.max_new_tokens < 2:
            raise UserError(
                f"sampling.max_new_tokens ({self.sampling.max_new_tokens}) leaves no room for a "
                f"prompt in data.max_length ({self.data.max_length}). Raise that."
            )

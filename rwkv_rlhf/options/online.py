"""The options that the online methods, such as PPO and GRPO, share."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.generation import RolloutEngineOptions, SamplingOptions
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.options.validation import ranged

LossNormalization = Literal["token", "sequence", "constant"]


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    """What the group of each online method has."""

    iterations: int | None = ranged(None, 0)
    """Rounds of sampling and learning. Unset: by trainer.max_steps or trainer.max_epochs."""
    samples: int = ranged(1, 1)
    """Replies to each prompt."""
    epochs: int = ranged(1, 1)
    """Epochs of updates on an iteration's replies."""
    minibatches: int = ranged(1, 1)
    """Optimizer updates in each of those epochs."""


@dataclass(frozen=True, kw_only=True)
class PolicyGradientOptions(OnlineOptions):
    """What the `ppo` and `grpo` groups both have."""

    loss: Literal["clip", "cispo"] = "clip"
    """PPO's clipped objective; or CISPO's, which caps the ratio and keeps each token's gradient."""
    clip: float = ranged(0.2, 0, exclusive=True)
    """How far a token's probability ratio may leave 1 before it stops gaining."""
    clip_high: float | None = ranged(None, 0, exclusive=True)
    """The same, upwards alone. CISPO's cap is 1 more than this. Unset: clip."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """A ratio for each token, or for each reply: the geometric mean of its tokens'."""
    loss_normalization: LossNormalization = "token"
    """The mean over all tokens; over each reply first; or over replies x max_new_tokens."""
    max_sampler_weight: float | None = ranged(None, 1)
    """Weigh a token by the trainer's probability over the sampler's, up to this. Unset: by 1."""
    entropy_coef: float = ranged(0.0, 0)
    """Weight of a bonus for the tokens' mean entropy."""
    kl_coef: float = ranged(0.05, 0)
    """The weight of the KL penalty, for each nat from the reference model."""
    max_kl: float | None = ranged(100.0, 0, exclusive=True)
    """Stop, and keep the last good weights, when a reply's mean KL passes this many nats."""
    no_stop_penalty: float = ranged(1.0, 0)
    """Subtracted from the score of a reply that never stops."""
    overlong_buffer: float = ranged(0.0, 0, 1)
    """Over this last fraction of max_new_tokens, a penalty for length rises from 0 to 1."""
    mask_truncated: bool = False
    """Take no loss from a reply that never stops. Its score stays in the baseline."""


@dataclass(frozen=True, kw_only=True)
class OnlineRunOptions(RunOptions):
    """A run that learns from its own replies."""

    input_options = (*RunOptions.input_options, "tools.functions", "tools.environment")

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    generation: RolloutEngineOptions = field(default_factory=RolloutEngineOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)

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
        """Refuses lengths that leave no tokens for a prompt, and tools outside a chat."""
        if self.tools.enabled and self.data.template == "plain":
            raise UserError("Tools and environments need a chat. Set data.template to chat.")
        if self.data.max_length - self.sampling.max_new_tokens < 2:
            raise UserError(
                f"sampling.max_new_tokens ({self.sampling.max_new_tokens}) leaves no room for a "
                f"prompt in data.max_length ({self.data.max_length}). Raise that."
            )


@dataclass(frozen=True, kw_only=True)
class PolicyGradientRunOptions(OnlineRunOptions):
    """A run that learns from the rewards of its own replies."""

    input_options = (*OnlineRunOptions.input_options, "reward.model", "reward.function")
    pretrained_lr = 3e-6

    reward: RewardOptions = field(default_factory=RewardOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """The group of the method's own options."""
        raise NotImplementedError

    @property
    def needs_reference_model(self) -> bool:
        """For the KL's penalty or its limit, or for a custom loss."""
        options = self.algorithm_options
        return bool(options.kl_coef or options.max_kl or self.loss)

"""The options of the methods that train a language model."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.options.ranges import ranged
from rwkv_rlhf.options.run import RunOptions


@dataclass(kw_only=True)
class SFTRunOptions(RunOptions):
    """Fine-tune a language model on conversations or text."""

    command = "sft"


@dataclass(kw_only=True)
class DPOOptions:
    """Learning from preferences directly."""

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The last two need no reference."""
    beta: float | None = ranged(None, 0, exclusive=True)
    """The scale of the rewards; for orpo, the weight of the odds. Unset: 0.1, or 2 for simpo."""
    margin: float | None = ranged(None, 0)
    """The chosen response's wanted lead, added to the data's. Unset: 0, or 1 for simpo."""


@dataclass(kw_only=True)
class DPORunOptions(RunOptions):
    """Train a language model on preferences, with DPO, IPO, SimPO or ORPO."""

    command = "dpo"
    pretrained_lr = 1e-6

    dpo: DPOOptions = field(default_factory=DPOOptions)


@dataclass(kw_only=True)
class SamplingOptions:
    """How replies are sampled."""

    max_new_tokens: int = ranged(256, 1)
    """The longest reply, its stop included."""
    temperature: float = ranged(0.7, 0, exclusive=True)
    """Holds for the sampler, the policy and the reference alike."""
    stop: list[str] = field(default_factory=list)
    """Texts that end a reply, beside the start of the user's next turn."""
    stop_tokens: list[int] = field(default_factory=list)
    """Token ids that end a reply, beside the end token."""


@dataclass(kw_only=True)
class RewardOptions:
    """What scores a reply. Several sources are added up."""

    model: list[str] = field(default_factory=list)
    """A reward model's folder or hub id, or a Hugging Face sequence classifier's."""
    function: list[str] = field(default_factory=list)
    """file.py:name, called as f(prompts=, completions=, **columns) to return floats."""
    weights: list[float] | None = None
    """One for each source, models first. Unset: all 1."""
    normalize: bool = True
    """Shift and scale our reward models to mean 0 and deviation 1 on their validation data."""
    ensemble: Literal["min", "mean_less_spread", "mean"] | None = None
    """Join all heads of all our reward models into one source. Unset: each model is a source."""
    label: str | None = None
    """The class whose log-odds are a classifier's reward. Unset: its only one, or positive."""


@dataclass(kw_only=True)
class OnlineOptions:
    iterations: int | None = ranged(None, 0)
    """Rounds of sampling and learning. Unset: by trainer.max_steps or trainer.max_epochs."""
    samples: int = ranged(1, 1)
    """Replies to each prompt."""
    epochs: int = ranged(4, 1)
    """Times that an iteration's replies are learned from."""
    minibatches: int = ranged(1, 1)
    """Updates in each of those epochs."""
    clip: float = ranged(0.2, 0, exclusive=True)
    """How far a token's probability ratio may leave 1 before it stops gaining."""
    kl_coef: float = ranged(0.05, 0)
    """The price of a nat of KL from the starting model."""
    max_kl: float | None = ranged(100.0, 0, exclusive=True)
    """Stop, and keep the last good weights, when a reply's mean KL passes this many nats."""
    no_stop_penalty: float = ranged(1.0, 0)
    """Subtracted from the score of a reply that never stops."""


@dataclass(kw_only=True)
class PPOOptions(OnlineOptions):
    """PPO. An iteration takes batch_size prompts for each device and accumulated pass."""

    kl_target: float | None = ranged(None, 0, exclusive=True)
    """Adapt kl_coef to hold a reply's KL near this many nats. Unset: kl_coef is fixed."""
    kl_horizon: int = ranged(10_000, 1)
    """Replies over which kl_coef adapts by a fifth at most."""
    gamma: float = ranged(1.0, 0, 1)
    """The discount."""
    lam: float = ranged(0.95, 0, 1)
    """GAE's lambda."""
    whiten: bool = True
    """Bring an iteration's advantages to mean 0 and deviation 1."""
    entropy_coef: float = ranged(0.0, 0)
    """Weight of a bonus for each token's entropy."""
    critic: Literal["auto", "head", "reward"] = "auto"
    """A head on the policy, or a copy of the reward model. auto takes that where it can."""
    critic_lr: float | None = ranged(None, 0)
    """Unset: optim.lr, and for a head at least 0.1 / width."""
    value_coef: float = ranged(0.1, 0)
    """Weight of the critic's loss."""
    value_clip: float = ranged(0.2, 0, exclusive=True)
    """How far a value may move in an iteration before it stops gaining."""
    sft_data: str | None = None
    """Conversations or text whose SFT loss is mixed in, one record for each prompt."""
    sft_coef: float = ranged(1.0, 0)
    """Weight of that loss."""


@dataclass(kw_only=True)
class OnlineRunOptions(RunOptions):
    pretrained_lr = 3e-6

    reward: RewardOptions = field(default_factory=RewardOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)


@dataclass(kw_only=True)
class PPORunOptions(OnlineRunOptions):
    """Train a language model against a reward, with PPO."""

    command = "ppo"

    ppo: PPOOptions = field(default_factory=PPOOptions)

    @property
    def minibatches(self) -> int:
        return self.ppo.minibatches


@dataclass(kw_only=True)
class GRPOOptions(OnlineOptions):
    """GRPO. An iteration takes batch_size prompts for each device and accumulated pass."""

    samples: int = ranged(8, 2)
    """Replies to each prompt, which are compared with each other."""
    epochs: int = ranged(1, 1)
    """Times that an iteration's replies are learned from."""
    method: Literal["grpo", "rloo"] = "grpo"
    """grpo scales by the group's deviation, with the KL in the loss. rloo charges it as reward."""


@dataclass(kw_only=True)
class GRPORunOptions(OnlineRunOptions):
    """Train a language model against a reward, with GRPO or RLOO."""

    command = "grpo"

    grpo: GRPOOptions = field(default_factory=GRPOOptions)

    @property
    def minibatches(self) -> int:
        return self.grpo.minibatches

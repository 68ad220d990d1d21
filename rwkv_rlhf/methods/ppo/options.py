"""The options of `rwkv-rlhf ppo`."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import PolicyGradientOptions, PolicyGradientRunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class PPOOptions(PolicyGradientOptions):
    """PPO. An iteration takes batch_size prompts for each device and micro-batch."""

    epochs: int = ranged(4, 1)
    """Epochs of updates on an iteration's replies."""
    kl_target: float | None = ranged(None, 0, exclusive=True)
    """Adapt kl_coef to hold a reply's KL near this many nats. Unset: kl_coef is fixed."""
    kl_horizon: int = ranged(10_000, 1)
    """Replies over which kl_coef adapts by a fifth at most."""
    gamma: float = ranged(1.0, 0, 1)
    """The discount."""
    lam: float = ranged(0.95, 0, 1)
    """GAE's lambda."""
    whiten: bool = True
    """Bring an iteration's advantages to mean 0 and standard deviation 1."""
    step_rewards: bool = True
    """Pay a process reward model's score step by step, and not all at the reply's end."""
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


@dataclass(frozen=True, kw_only=True)
class PPORunOptions(PolicyGradientRunOptions):
    """Train a language model against a reward, with PPO."""

    input_options = (*PolicyGradientRunOptions.input_options, "ppo.sft_data")

    ppo: PPOOptions = field(default_factory=PPOOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """The group of this method's own options."""
        return self.ppo

    def check(self) -> None:
        """Also refuses an adaptive KL coefficient that could never leave 0."""
        super().check()
        if self.ppo.kl_target and not self.ppo.kl_coef:
            raise UserError("ppo.kl_target adapts ppo.kl_coef by factors, so that must be above 0.")

"""The options of `rwkv-rlhf ppo`."""

from dataclasses import dataclass, field
from typing import Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import PolicyGradientOptions, PolicyGradientRunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class PPOOptions(PolicyGradientOptions):
    """PPO and its critic."""

    epochs: int = ranged(4, 1)
    """Number of optimisation passes over the replies that one iteration has sampled."""
    kl_target: float | None = ranged(None, 0, exclusive=True)
    """Target of the adaptive KL controller, in nats per reply: ppo.kl_coef is adjusted to keep the
    KL from the reference model near it. If unset, ppo.kl_coef stays fixed."""
    kl_horizon: int = ranged(10_000, 1)
    """Horizon of the adaptive KL controller, in sampled replies. Over this many replies,
    ppo.kl_coef changes by at most about 20%. It is used only with ppo.kl_target."""
    gamma: float = ranged(1.0, 0, 1)
    """Discount factor per token, for the returns and advantages."""
    lam: float = ranged(0.95, 0, 1)
    """Lambda of generalised advantage estimation (GAE). Lower values rely more on the critic."""
    whiten: bool = True
    """Whether to normalise each iteration's advantages to mean 0 and standard deviation 1."""
    step_rewards: bool = True
    """Whether a process reward model's reward is assigned at the end of each reasoning step,
    instead of all at the reply's last token."""
    critic: Literal["auto", "head", "reward"] = "auto"
    """Value model to use: a new value head on the policy (head), or a trainable copy of the reward
    model (reward). auto uses the copy if the reward model is compatible with the policy, which
    needs the same tokenizer, and otherwise a head."""
    critic_lr: float | None = ranged(None, 0)
    """Peak learning rate of the critic. If unset, it is optim.lr, but for a value head at least 0.1
    / model.width."""
    value_coef: float = ranged(0.1, 0)
    """Coefficient of the critic's value loss in the total loss (TRL's vf_coef)."""
    value_clip: float = ranged(0.2, 0, exclusive=True)
    """Clip range of the value loss: a new value prediction is clipped to within this distance of
    the prediction at sampling time (TRL's cliprange_value)."""
    sft_data: str | None = None
    """Conversations or text on which an SFT loss is added to PPO's loss, as in InstructGPT's
    PPO-ptx. One record is used for each prompt. If unset, no SFT loss is added."""
    sft_coef: float = ranged(1.0, 0)
    """Coefficient of the SFT loss on ppo.sft_data in the total loss."""


@dataclass(frozen=True, kw_only=True)
class PPORunOptions(PolicyGradientRunOptions):
    """Train a language model against a reward, with PPO."""

    input_options = (*PolicyGradientRunOptions.input_options, "ppo.sft_data")

    group_name = "ppo"

    ppo: PPOOptions = field(default_factory=PPOOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """Returns the `ppo` group of options."""
        return self.ppo

    def check(self) -> None:
        """Raises UserError if options conflict, such as an adaptive KL coefficient of 0."""
        super().check()
        if self.ppo.kl_target and not self.ppo.kl_coef:
            raise UserError("With ppo.kl_target, ppo.kl_coef must be above 0, as it is multiplied.")

"""The options that the online methods, such as PPO and GRPO, share."""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.generation import REPLY_TOKENS, RolloutEngineOptions, SamplingOptions
from rwkv_rlhf.options.reward_sources import TrainingRewardOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.options.validation import ranged

LossNormalization = Literal["token", "sequence", "constant"]
MAX_KL = 100.0  # the default, in nats, for a reply of up to `REPLY_TOKENS` tokens


@dataclass(frozen=True, kw_only=True)
class OnlineOptions:
    """The options that the `ppo`, `grpo` and `distill` groups have in common."""

    iterations: int | None = ranged(None, 0)
    """Number of iterations to train for. An iteration samples replies to a batch of prompts and
    updates the policy on them. If unset, trainer.max_steps or trainer.max_epochs ends the run."""
    samples: int = ranged(1, 1)
    """Number of replies that are sampled for each prompt."""
    epochs: int = ranged(1, 1)
    """Number of optimisation passes over the replies that one iteration has sampled."""
    minibatches: int = ranged(1, 1)
    """Number of minibatches into which an iteration's prompts are split in each pass. Each
    minibatch is one optimizer update."""


@dataclass(frozen=True, kw_only=True)
class PolicyGradientOptions(OnlineOptions):
    """The options that the `ppo` and `grpo` groups have in common."""

    loss: Literal["clip", "cispo"] = "clip"
    """Policy loss. clip is PPO's clipped surrogate objective. cispo is REINFORCE weighted by the
    detached probability ratio, capped at 1 + clip_high, so that no token loses its gradient."""
    clip: float = ranged(0.2, 0, exclusive=True)
    """PPO's epsilon. The ratio of a token's new to its old probability is clipped to [1 - clip, 1 +
    clip_high]."""
    clip_high: float | None = ranged(None, 0, exclusive=True)
    """Upper epsilon: the probability ratio is clipped from above at 1 + clip_high, in both the clip
    and the cispo loss. If unset, it equals clip."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether each token has its own probability ratio (token), or all tokens of a reply share the
    geometric mean of their ratios (sequence, as in GSPO)."""
    loss_normalization: LossNormalization = "token"
    """How the per-token losses are averaged: over all tokens of the minibatch (token); within each
    reply and then over the replies (sequence); or by dividing their sum by the number of replies x
    sampling.max_new_tokens (constant, as in Dr. GRPO)."""
    max_sampler_weight: float | None = ranged(None, 1)
    """Cap for truncated importance sampling, which corrects for numerical differences between
    generation and training. Each token's loss is multiplied by min(p_training / p_generation, cap).
    If unset, no correction is applied."""
    entropy_coef: float = ranged(0.0, 0)
    """Coefficient of the entropy bonus: this times the mean token entropy is subtracted from the
    loss, to encourage exploration."""
    kl_coef: float = ranged(0.05, 0)
    """Coefficient of the KL penalty, which keeps the policy close to the reference model. Each
    token's reward is reduced by kl_coef x log(p_policy / p_reference)."""
    max_kl: Annotated[float, Field(gt=0, allow_inf_nan=False)] | Literal["auto"] | None = "auto"
    """Limit on the KL divergence from the reference model, in nats, summed over a reply's tokens
    and averaged over the replies. Above it, training stops. auto is 100, and with thinking on, 100
    for every 256 tokens of sampling.max_new_tokens. null turns the check off."""
    no_stop_penalty: float = ranged(1.0, 0)
    """Penalty subtracted from the score of a reply that is cut off before it ends by itself (TRL's
    missing_eos_penalty)."""
    overlong_buffer: float = ranged(0.0, 0, 1)
    """DAPO's soft length penalty, as a fraction of sampling.max_new_tokens. Over this last part of
    the length limit, a penalty on the reply's score rises linearly from 0 to 1. 0 turns it off."""
    mask_truncated: bool = False
    """Whether to exclude from the loss the replies that are cut off at the length limit. Their
    scores still count towards the baseline of the advantages."""

    @property
    def kl_limit(self) -> float | None:
        """Returns `max_kl` once the run has resolved it."""
        assert self.max_kl != "auto"
        return self.max_kl


@dataclass(frozen=True, kw_only=True)
class OnlineRunOptions(RunOptions):
    """The options of a run that trains the policy on replies that it samples itself."""

    input_options = (*RunOptions.input_options, "tools.functions", "tools.environment")

    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    generation: RolloutEngineOptions = field(default_factory=RolloutEngineOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)

    @property
    def algorithm_options(self) -> OnlineOptions:
        """Returns the method's own group of options, such as `self.ppo`."""
        raise NotImplementedError

    @property
    def minibatches(self) -> int:
        """Returns the number of optimizer updates among which an iteration's prompts are
        divided."""
        return self.algorithm_options.minibatches

    @property
    def thinking(self) -> bool | None:
        return self.sampling.thinking

    @property
    def step_limit(self) -> int | None:
        return self.algorithm_options.iterations

    @property
    def replies_per_rank(self) -> int:
        """Returns the number of replies that one rank samples in an iteration."""
        prompts = self.data.batch_size * self.trainer.accumulate_grad_batches
        return prompts * self.algorithm_options.samples

    @property
    def max_prompt_tokens(self) -> int | None:
        """Returns the part of `data.max_length` that is left for a prompt, or None for no limit."""
        return self.data.max_length and self.data.max_length - self.sampling.token_limit()

    def reply_lengths(self, thinks: bool) -> dict[str, Any]:
        return {"sampling.max_new_tokens": self.sampling.token_limit(thinks)}

    def check(self) -> None:
        """Raises UserError if no tokens are left for the prompt, or tools are used without chat."""
        if self.tools.enabled and self.data.template == "plain":
            raise UserError("Tools and environments need a chat. Set data.template to chat or bot.")
        if self.max_prompt_tokens is not None and self.max_prompt_tokens < 2:
            raise UserError(
                f"sampling.max_new_tokens ({self.sampling.token_limit()}) leaves no room for a "
                f"prompt in data.max_length ({self.data.max_length}). Raise data.max_length."
            )


@dataclass(frozen=True, kw_only=True)
class PolicyGradientRunOptions(OnlineRunOptions):
    """The options of a run that trains the policy on the rewards of its own sampled replies."""

    input_options = (
        *OnlineRunOptions.input_options,
        "reward.model",
        "reward.function",
        "reward.monitor",
    )
    pretrained_lr = 3e-6
    group_name: ClassVar[str]  # of the method's own options, such as "ppo"

    reward: TrainingRewardOptions = field(default_factory=TrainingRewardOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """Returns the method's own group of options, such as `self.ppo`."""
        raise NotImplementedError

    @property
    def offloads_rewards(self) -> bool:
        return self.reward.offload

    @property
    def keeps_last_good_weights(self) -> bool:
        return bool(self.algorithm_options.max_kl)

    @property
    def needs_reference_model(self) -> bool:
        """Returns whether a KL penalty, a KL limit or a custom loss needs the reference model."""
        options = self.algorithm_options
        return bool(options.kl_coef or options.max_kl or self.loss)

    def reply_lengths(self, thinks: bool) -> dict[str, Any]:
        values = super().reply_lengths(thinks)
        if self.algorithm_options.max_kl == "auto":  # the KL is a sum over a reply's tokens
            factor = max(self.sampling.token_limit(thinks) / REPLY_TOKENS, 1) if thinks else 1
            values[f"{self.group_name}.max_kl"] = MAX_KL * factor
        return values

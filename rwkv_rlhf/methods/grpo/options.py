"""The options of `rwkv-rlhf grpo`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import PolicyGradientOptions, PolicyGradientRunOptions
from rwkv_rlhf.options.validation import ranged

# None of these papers uses a fixed penalty for a reply that does not stop.
_NO_KL: dict[str, Any] = {"kl_coef": 0.0, "max_kl": None, "no_stop_penalty": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "dapo": _NO_KL | {"clip_high": 0.28, "dynamic_sampling": 3, "overlong_buffer": 0.2},
    "dr_grpo": _NO_KL | {"loss_normalization": "constant", "scale_advantages": "none"},
    "gspo": _NO_KL
    | {"importance_sampling_level": "sequence", "loss_normalization": "sequence"}
    | {"clip": 3e-4, "clip_high": 4e-4},
    "cispo": _NO_KL | {"loss": "cispo", "clip_high": 4.0},
    "reinforce_pp": {"method": "reinforce_pp", "kl_coef": 0.01, "no_stop_penalty": 0.0},
}


@dataclass(frozen=True, kw_only=True)
class GRPOOptions(PolicyGradientOptions):
    """GRPO and related methods that need no critic."""

    samples: int = ranged(8, 1)
    """Group size: the number of replies sampled for each prompt, whose scores are compared to
    compute the advantages (TRL's num_generations)."""
    kl_coef: float = ranged(0.05, 0)
    """Coefficient of the KL penalty, which keeps the policy close to the reference model. This is
    TRL's beta, but TRL's default is 0, whereas here the penalty is on by default. Set it to 0 to
    match TRL; with grpo.max_kl null too, no reference model is kept. The penalty is added to the
    loss for grpo, and subtracted from the reward for rloo and reinforce_pp."""
    preset: Literal["dapo", "dr_grpo", "gspo", "cispo", "reinforce_pp"] | None = None
    """Published variant whose hyperparameters replace the defaults of the grpo options. Options
    that you set yourself take precedence. If unset, the ordinary defaults apply."""
    method: Literal["grpo", "rloo", "reinforce_pp"] = "grpo"
    """Advantage estimator. grpo subtracts the mean score of the prompt's replies, rloo subtracts
    the mean of the prompt's other replies, and reinforce_pp whitens the per-token returns over the
    whole batch."""
    scale_advantages: Literal["group", "batch", "none"] | None = None
    """Standard deviation by which the advantages are divided: that of the scores of the prompt's
    replies (group), that of all scores in the batch (batch), or none. If unset, it is group for
    grpo and none for rloo."""
    dynamic_sampling: int = ranged(0, 0)
    """DAPO's dynamic sampling: the maximum number of extra batches to sample per iteration, to
    replace prompts whose replies all have the same score and so give no gradient. 0 turns it
    off."""


@dataclass(frozen=True, kw_only=True)
class GRPORunOptions(PolicyGradientRunOptions):
    """Train a language model against a reward, with GRPO or a variant such as DAPO or RLOO."""

    group_name = "grpo"

    grpo: GRPOOptions = field(default_factory=GRPOOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """Returns the `grpo` group of options."""
        return self.grpo

    def preset_values(self) -> dict[str, Any]:
        """Returns the option values that `grpo.preset` sets, by dotted name."""
        values = PRESETS[self.grpo.preset] if self.grpo.preset else {}
        return {f"grpo.{name}": value for name, value in values.items()}

    def check(self) -> None:
        """Raises UserError if options conflict, such as one sample where a group is needed."""
        super().check()
        options = self.grpo
        if options.samples < 2 and (options.method != "reinforce_pp" or options.dynamic_sampling):
            raise UserError("grpo.samples must be at least 2, as a prompt's replies are compared.")
        if options.method == "reinforce_pp" and options.scale_advantages:
            raise UserError("reinforce_pp whitens its advantages. Unset grpo.scale_advantages.")

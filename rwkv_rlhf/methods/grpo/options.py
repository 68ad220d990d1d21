"""The options of `rwkv-rlhf grpo`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import PolicyGradientOptions, PolicyGradientRunOptions
from rwkv_rlhf.options.validation import ranged

# None of these papers charges a reply for not stopping.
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
    """GRPO. An iteration takes batch_size prompts for each device and micro-batch."""

    samples: int = ranged(8, 1)
    """Replies to each prompt, which are compared with each other."""
    preset: Literal["dapo", "dr_grpo", "gspo", "cispo", "reinforce_pp"] | None = None
    """That paper's values, for the options of this group that you do not set."""
    method: Literal["grpo", "rloo", "reinforce_pp"] = "grpo"
    """The baseline: the group's mean, the other replies' mean, or the mean of all tokens."""
    scale_advantages: Literal["group", "batch", "none"] | None = None
    """Divide by the standard deviation of whose scores. Unset: group, and for rloo none."""
    dynamic_sampling: int = ranged(0, 0)
    """Further batches to sample, at most, to replace the groups whose scores are all equal."""


@dataclass(frozen=True, kw_only=True)
class GRPORunOptions(PolicyGradientRunOptions):
    """Train a language model against a reward, with GRPO or one of its kin."""

    grpo: GRPOOptions = field(default_factory=GRPOOptions)

    @property
    def algorithm_options(self) -> PolicyGradientOptions:
        """The group of this method's own options."""
        return self.grpo

    def preset_values(self) -> dict[str, Any]:
        """Of `grpo.preset`."""
        values = PRESETS[self.grpo.preset] if self.grpo.preset else {}
        return {f"grpo.{name}": value for name, value in values.items()}

    def check(self) -> None:
        """Also refuses a group of one, where replies are compared."""
        super().check()
        options = self.grpo
        if options.samples < 2 and (options.method != "reinforce_pp" or options.dynamic_sampling):
            raise UserError("grpo.samples must be at least 2, as a prompt's replies are compared.")
        if options.method == "reinforce_pp" and options.scale_advantages:
            raise UserError("reinforce_pp whitens its advantages. Unset grpo.scale_advantages.")

"""The options of `rwkv-rlhf dpo`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class DPOOptions:
    """DPO and related preference losses."""

    loss: Literal["dpo", "robust", "ipo", "simpo", "orpo"] = "dpo"
    """Preference loss to train with. robust is DPO for noisy labels, and needs dpo.label_smoothing.
    simpo and orpo need no reference model."""
    beta: float | None = ranged(None, 0, exclusive=True)
    """Scale of the implicit rewards in the loss. For dpo, robust and ipo, a higher beta keeps
    the policy closer to the reference model. For orpo, it is the weight of the odds-ratio term. If
    unset, it is 2 for simpo and 0.1 otherwise."""
    margin: float | None = ranged(None, 0)
    """Target margin by which the chosen response's implicit reward should exceed the rejected
    one's. It is added to any margin in the data. If unset, it is 1 for simpo and 0 otherwise."""
    label_smoothing: float = ranged(0.0, 0)
    """Fraction of the preferences that the robust loss takes to be flipped, such as 0.1. It must be
    below 0.5. At 0, the robust loss equals the dpo loss."""
    sft_coef: float = ranged(0.0, 0)
    """Coefficient of an SFT loss on the chosen responses, which is added to the preference loss so
    that they stay likely. It is the mean negative log-probability of a step's chosen tokens."""


@dataclass(frozen=True, kw_only=True)
class DPORunOptions(RunOptions):
    """Train a language model on preferences, with DPO, IPO, SimPO or ORPO."""

    pretrained_lr = 1e-6

    dpo: DPOOptions = field(default_factory=DPOOptions)

    def check(self) -> None:
        """Raises UserError if `dpo.label_smoothing` is too high, or the loss would ignore it."""
        if self.dpo.label_smoothing >= 0.5:
            raise UserError(
                f"dpo.label_smoothing is {self.dpo.label_smoothing:g}, and must be below 0.5, "
                "since labels that are flipped half of the time say nothing."
            )
        if self.dpo.label_smoothing and self.dpo.loss != "robust":
            raise UserError("dpo.label_smoothing applies only to one loss. Say --dpo.loss robust.")

    def method_defaults(self) -> dict[str, Any]:
        """Returns the defaults of `beta` and `margin`, which depend on the loss."""
        beta, margin = (2.0, 1.0) if self.dpo.loss == "simpo" else (0.1, 0.0)
        return {"dpo.beta": beta, "dpo.margin": margin}

"""The options of `rwkv-rlhf dpo`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class DPOOptions:
    """DPO and related preference losses."""

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """Preference loss to train with. simpo and orpo need no reference model."""
    beta: float | None = ranged(None, 0, exclusive=True)
    """Scale of the implicit rewards in the loss. For dpo and ipo, a higher beta keeps the policy
    closer to the reference model. For orpo, it is the weight of the odds-ratio term. If unset, it
    is 2 for simpo and 0.1 otherwise."""
    margin: float | None = ranged(None, 0)
    """Target margin by which the chosen response's implicit reward should exceed the rejected
    one's. It is added to any margin in the data. If unset, it is 1 for simpo and 0 otherwise."""


@dataclass(frozen=True, kw_only=True)
class DPORunOptions(RunOptions):
    """Train a language model on preferences, with DPO, IPO, SimPO or ORPO."""

    pretrained_lr = 1e-6

    dpo: DPOOptions = field(default_factory=DPOOptions)

    def method_defaults(self) -> dict[str, Any]:
        """Returns the defaults of `beta` and `margin`, which depend on the loss."""
        beta, margin = (2.0, 1.0) if self.dpo.loss == "simpo" else (0.1, 0.0)
        return {"dpo.beta": beta, "dpo.margin": margin}

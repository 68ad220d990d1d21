"""The options of `rwkv-rlhf dpo`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class DPOOptions:
    """Learning from preferences directly."""

    loss: Literal["dpo", "ipo", "simpo", "orpo"] = "dpo"
    """The last two need no reference model."""
    beta: float | None = ranged(None, 0, exclusive=True)
    """The scale of the rewards; for orpo, the weight of the odds. Unset: 0.1, or 2 for simpo."""
    margin: float | None = ranged(None, 0)
    """The target margin between the two rewards, added to the data's. Unset: 0; 1 for simpo."""


@dataclass(frozen=True, kw_only=True)
class DPORunOptions(RunOptions):
    """Train a language model on preferences, with DPO, IPO, SimPO or ORPO."""

    pretrained_lr = 1e-6

    dpo: DPOOptions = field(default_factory=DPOOptions)

    def method_defaults(self) -> dict[str, Any]:
        """Returns the defaults of `beta` and `margin`, which depend on the loss."""
        beta, margin = (2.0, 1.0) if self.dpo.loss == "simpo" else (0.1, 0.0)
        return {"dpo.beta": beta, "dpo.margin": margin}

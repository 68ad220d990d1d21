"""The registry of training methods, which the command line and `train()` both read."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

from rwkv_rlhf.options.run import RunOptions

if TYPE_CHECKING:
    from rwkv_rlhf.training.module import TrainingModule


@dataclass(frozen=True)
class Method:
    """A training method, which is a package with an `options.py` and a `module.py`.

    Its classes are imported by name on first use, so that `--help` does not import torch.
    """

    package: str
    options_class_name: str
    module_class_name: str

    @property
    def options_class(self) -> type[RunOptions]:
        """The dataclass of the method's options."""
        return getattr(import_module(f"{self.package}.options"), self.options_class_name)  # type: ignore[no-any-return]

    @property
    def module_class(self) -> "type[TrainingModule]":
        """The method's LightningModule."""
        return getattr(import_module(f"{self.package}.module"), self.module_class_name)  # type: ignore[no-any-return]


METHODS = {
    "sft": Method("rwkv_rlhf.methods.sft", "SFTRunOptions", "SFTModule"),
    "rm": Method("rwkv_rlhf.methods.rm", "RewardRunOptions", "RewardModelingModule"),
    "ppo": Method("rwkv_rlhf.methods.ppo", "PPORunOptions", "PPOModule"),
    "dpo": Method("rwkv_rlhf.methods.dpo", "DPORunOptions", "DPOModule"),
    "grpo": Method("rwkv_rlhf.methods.grpo", "GRPORunOptions", "GRPOModule"),
    "kto": Method("rwkv_rlhf.methods.kto", "KTORunOptions", "KTOModule"),
    "distill": Method("rwkv_rlhf.methods.distill", "DistillRunOptions", "DistillModule"),
}

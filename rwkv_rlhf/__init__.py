"""Reward models and RLHF for RWKV language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rwkv_rlhf.api import train
    from rwkv_rlhf.errors import TrainingError, UserError
    from rwkv_rlhf.generation.policy import Policy
    from rwkv_rlhf.models import RWKV
    from rwkv_rlhf.models.reward.model import RewardModel
    from rwkv_rlhf.objectives.preference import loss_function
    from rwkv_rlhf.options.reward import RewardConfig

__all__ = [
    "RWKV",
    "Policy",
    "RewardConfig",
    "RewardModel",
    "TrainingError",
    "UserError",
    "loss_function",
    "train",
]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "RWKV": "models",
    "Policy": "generation.policy",
    "RewardConfig": "options.reward",
    "RewardModel": "models.reward.model",
    "TrainingError": "errors",
    "UserError": "errors",
    "loss_function": "objectives.preference",
    "train": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

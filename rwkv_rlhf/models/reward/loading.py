"""Reads a saved reward model's settings and weights."""

from pathlib import Path
from typing import Any

from torch import nn

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.merged_adapter import read_model_weights
from rwkv_rlhf.models.reward.readouts import Readout
from rwkv_rlhf.models.rwkv.weight_names import (
    REWARD_KEYS,
    backbone_weights,
    count_reward_heads,
    match_weights,
    reward_weights,
    vision_weights,
)
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.storage.weights import read_weights


def read_settings(path: Path) -> dict[str, Any]:
    """Returns the `reward` section of a saved model's config, or an empty dict if it has none."""
    settings: dict[str, Any] = read_config(path).get("reward", {})
    return settings


def read_args(path: Path, readout: Readout) -> dict[str, Any]:
    """Returns the `args` with which to rebuild the `RewardModel` saved at `path`."""
    stored = read_settings(path)
    return {
        **stored.get("config", {}),
        "padding": stored.get("padding", "skip"),
        "max_length": stored.get("max_length"),
        "heads": (count_reward_heads(path) or 1) if type(readout) is Readout else 1,
    }


def load_all_weights(model: nn.Module, path: str | Path) -> None:
    """Loads the backbone's and the reward head's weights from `path` into a reward model."""
    weights = read_model_weights(locate(path), load_backbone_mmap)
    inner = backbone_weights(weights) | vision_weights(weights)
    backbone = {f"rwkv.{name}": tensor for name, tensor in inner.items()}
    try:
        model.load_state_dict(match_weights(backbone | reward_weights(weights), model))
    except UserError as error:
        raise UserError(f"Cannot load {path}: {error}") from error


def load_head_weights(model: nn.Module, path: Path) -> bool:
    """Loads the reward head and the token-kind embeddings from `path` into a reward model.

    Returns False, and changes nothing, if `path` holds only a language model.
    """
    own = reward_weights(read_weights(path))
    if not own:
        return False
    try:
        for name, tensor in match_weights(own, model, only=REWARD_KEYS).items():
            model.get_parameter(name).data = tensor.float().clone()
    except UserError as error:
        raise UserError(f"Cannot load {path}: {error}") from error
    return True

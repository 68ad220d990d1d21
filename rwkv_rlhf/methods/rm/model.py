"""Builds the reward model that a run starts from, with a new head or a stored one."""

from pathlib import Path
from typing import Any, NamedTuple

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.adapters import HEADS, adapter_folder
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.models.reward.readouts import Readout, read_readout
from rwkv_rlhf.models.rwkv.weight_names import count_reward_heads
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.support.json_files import read_json


class StoredHead(NamedTuple):
    """A trained reward head that is stored with the run's adapter or base model."""

    path: Path
    outputs: int
    readout: Readout


def find_stored_head(options: RewardRunOptions) -> StoredHead | None:
    """Returns the reward head stored in `adapter.path`, else the one in `model.base`, or None."""
    adapter = adapter_folder(options.adapter.path) if options.adapter.path else None
    if adapter and (adapter / HEADS).exists():
        path, settings = adapter / HEADS, read_json(adapter / "adapter.json").get("reward", {})
    elif options.model.base:
        path, settings = locate(options.model.base), base_settings(options)
    else:
        return None
    outputs = count_reward_heads(path)
    return StoredHead(path, outputs, read_readout(settings)) if outputs else None


def build_reward_model(
    options: RewardRunOptions, backbone: Backbone, readout: Readout
) -> RewardModel:
    """Builds a reward model on the backbone, loading a stored head if a compatible one exists.

    The padding mode and the number of heads default to those of `model.base`.
    """
    learns_preferences = type(readout) is Readout
    stored = base_settings(options) if learns_preferences else {}
    padding = options.rm.padding or stored.get("padding", "skip")
    padded_length = stored.get("max_length") or options.data.max_length
    if padding == "embed" and padded_length != options.data.max_length:
        raise UserError(
            f"{options.model.base} was trained padded to {padded_length} tokens, and its scores "
            f"depend on that. Set --data.max_length {padded_length}, or --rm.padding skip."
        )
    head = find_stored_head(options)
    if head and head.readout.meaning != readout.meaning:
        console.info(f"The reward head is new, as the stored one predicts {head.readout.meaning}.")
        head = None
    elif options.model.base:
        console.info("The reward head " + ("starts from the stored one." if head else "is new."))
    stored_heads = head.outputs if head and learns_preferences else None
    if head and stored_heads and options.rm.heads not in (None, stored_heads):
        raise UserError(f"{head.path} has {stored_heads} reward head(s). Leave rm.heads unset.")
    config = RewardConfig(
        heads=options.rm.heads or stored_heads or 1,
        padding=padding,
        max_length=padded_length if padding == "embed" else None,
        margin=options.rm.margin,
        centering=options.rm.centering,
    )
    model = RewardModel(config, backbone, _readout=readout)
    if head:
        model.load_head(head.path)
    return model


def base_settings(options: RewardRunOptions) -> dict[str, Any]:
    """Returns the reward settings that `model.base` stores, or {} if it is not a reward model."""
    config = read_config(locate(options.model.base)) if options.model.base else {}
    return dict(config.get("reward", {}))

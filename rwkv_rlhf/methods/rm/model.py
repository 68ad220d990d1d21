"""The reward model with which a run starts: a new head, or one that goes on from a stored one."""

from pathlib import Path

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.adapters import HEADS, adapter_folder
from rwkv_rlhf.models.reward_model import RewardModel, count_reward_heads
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config


def build_reward_model(options: RewardRunOptions, backbone: Backbone) -> RewardModel:
    """Padding and the number of heads are those of `model.base`, unless the options say."""
    base = locate(options.model.base) if options.model.base else None
    stored = read_config(base).get("reward", {}) if base else {}
    padding = options.rm.padding or stored.get("padding", "skip")
    padded_length = stored.get("max_length") or options.data.max_length
    if padding == "embed" and padded_length != options.data.max_length:
        raise UserError(
            f"{base} was trained padded to {padded_length} tokens, and its scores depend on that. "
            f"Set --data.max_length {padded_length}, or --rm.padding skip."
        )
    head_source = _adapter_heads_file(options) or base
    stored_heads = count_reward_heads(head_source) if head_source else 0
    if stored_heads and options.rm.heads not in (None, stored_heads):
        raise UserError(f"{head_source} has {stored_heads} reward head(s). Leave rm.heads unset.")
    config = RewardConfig(
        heads=options.rm.heads or stored_heads or 1,
        padding=padding,
        max_length=padded_length if padding == "embed" else None,
        margin=options.rm.margin,
        centering=options.rm.centering,
    )
    model = RewardModel(config, backbone)
    if head_source:
        loaded = model.load_head(head_source)
        console.info("The reward head " + ("goes on from the stored one." if loaded else "is new."))
    return model


def _adapter_heads_file(options: RewardRunOptions) -> Path | None:
    file = adapter_folder(options.adapter.path) / HEADS if options.adapter.path else None
    return file if file and file.exists() else None

"""`rwkv-rlhf rm`"""

from rwkv_rlhf import console
from rwkv_rlhf.backbone.adapters import HEADS, adapter_folder
from rwkv_rlhf.data.examples import Limit
from rwkv_rlhf.data.schemas import comparison
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.reward import RewardConfig, RewardRunOptions
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.tasks.reward import RewardTask
from rwkv_rlhf.tasks.reward_model import RewardModel

_SUMMARY = {
    "val/accuracy": "Validation accuracy",
    "val/longer_wins": "Baseline: the longer response wins",
    "val/loss": "Validation loss",
    "train/loss": "Training loss",
}


def train(options: RewardRunOptions) -> RewardTask:
    session = Session(options)
    rwkv, plan = session.prepare(comparison, Limit(options.data.max_length))
    base = locate(options.model.base) if options.model.base else None
    stored = read_config(base).get("reward", {}) if base else {}
    padding = options.rm.padding or stored.get("padding", "skip")
    padded_length = stored.get("max_length") or options.data.max_length
    if padding == "embed" and padded_length != options.data.max_length:
        raise UserError(
            f"{base} was trained padded to {padded_length} tokens, and its scores depend on that. "
            f"Set --data.max_length {padded_length}, or --rm.padding skip."
        )
    args = RewardConfig(
        padding=padding,
        max_length=padded_length if padding == "embed" else None,
        margin=options.rm.margin,
        centering=options.rm.centering,
    )
    task = RewardTask(plan, RewardModel(args, rwkv))
    if base:
        heads = adapter_folder(options.adapter.path) / HEADS if options.adapter.path else base
        kept = task.model.load_head(heads if heads.exists() else base)
        console.say("The reward head " + ("goes on from the stored one." if kept else "is new."))
    session.summarise(session.fit(task, {"rm.padding": padding}), _SUMMARY)
    return task

"""`rwkv-rlhf rm`"""

from rwkv_rlhf import console
from rwkv_rlhf.data.examples import Truncation
from rwkv_rlhf.data.kinds import PREFERENCE
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.adapters import HEADS, adapter_folder
from rwkv_rlhf.models.reward_model import RewardModel, count_reward_heads
from rwkv_rlhf.options.reward import RewardConfig, RewardRunOptions
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.tasks.reward import RewardTask

_SUMMARY = {
    "val/accuracy": "Validation accuracy",
    "val/longer_wins": "Baseline: the longer response wins",
    "val/loss": "Validation loss",
    "train/loss": "Training loss",
}


def train(options: RewardRunOptions) -> RewardTask:
    session = Session(options)
    rwkv, plan = session.prepare(PREFERENCE, Truncation(options.data.max_length))
    base = locate(options.model.base) if options.model.base else None
    stored = read_config(base).get("reward", {}) if base else {}
    padding = options.rm.padding or stored.get("padding", "skip")
    padded_length = stored.get("max_length") or options.data.max_length
    if padding == "embed" and padded_length != options.data.max_length:
        raise UserError(
            f"{base} was trained padded to {padded_length} tokens, and its scores depend on that. "
            f"Set --data.max_length {padded_length}, or --rm.padding skip."
        )
    stored_in = adapter_folder(options.adapter.path) / HEADS if options.adapter.path else base
    stored_in = stored_in if stored_in and stored_in.exists() else base
    found = count_reward_heads(stored_in) if stored_in else 0
    if found and options.rm.heads not in (None, found):
        raise UserError(f"{stored_in} has {found} reward head(s). Leave rm.heads unset.")
    args = RewardConfig(
        heads=options.rm.heads or found or 1,
        padding=padding,
        max_length=padded_length if padding == "embed" else None,
        margin=options.rm.margin,
        centering=options.rm.centering,
    )
    task = RewardTask(plan, RewardModel(args, rwkv), options.rm)
    if stored_in:
        kept = task.model.load_head(stored_in)
        console.info("The reward head " + ("goes on from the stored one." if kept else "is new."))
    session.summarise(session.fit(task, {"rm.padding": padding, "rm.heads": args.heads}), _SUMMARY)
    return task

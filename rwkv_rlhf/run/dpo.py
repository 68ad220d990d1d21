"""`rwkv-rlhf dpo`"""

import hashlib

from rwkv_rlhf.data.cache import cache_folder
from rwkv_rlhf.data.examples import Truncation
from rwkv_rlhf.data.kinds import PREFERENCE
from rwkv_rlhf.models.parameters import fingerprint
from rwkv_rlhf.options.policy import DPORunOptions
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.tasks.dpo import DPOTask

_SUMMARY = {
    "val/accuracy": "Validation accuracy of the implicit reward",
    "val/loss": "Validation loss",
    "train/loss": "Training loss",
}


def train(options: DPORunOptions) -> DPOTask:
    session = Session(options)
    refuse_reward_model(options.model.base)
    rwkv, plan = session.prepare(PREFERENCE, Truncation(options.data.max_length, keep_eos=False))
    # All that decides the reference's values, down to their rounding.
    key = [fingerprint(rwkv), plan.data.digest, plan.data.val_digest, plan.order]
    key += [session.trainer.precision, session.setup.layout]
    key += [session.trainer.strategy.root_device.type]
    name = f"reference-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.safetensors"
    task = DPOTask(plan, rwkv, options.dpo, cache_folder(options.data) / name)
    session.summarise(session.fit(task, {"dpo.loss": options.dpo.loss}), _SUMMARY)
    return task

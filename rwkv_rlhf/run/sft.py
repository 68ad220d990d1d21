"""`rwkv-rlhf sft`"""

from rwkv_rlhf.data.examples import Limit
from rwkv_rlhf.data.purposes import DEMONSTRATION
from rwkv_rlhf.options.policy import SFTRunOptions
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.tasks.sft import SFTTask

_SUMMARY = {"val/loss": "Validation loss, nats a token", "train/loss": "Training loss"}


def train(options: SFTRunOptions) -> SFTTask:
    session = Session(options)
    refuse_reward_model(options.model.base)
    rwkv, plan = session.prepare(DEMONSTRATION, Limit(options.data.max_length, keep_end=False))
    task = SFTTask(plan, rwkv)
    session.summarise(session.fit(task, {}), _SUMMARY)
    return task

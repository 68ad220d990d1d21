"""`rwkv-rlhf sft`"""

from rwkv_rlhf.data.examples import Truncation
from rwkv_rlhf.data.kinds import SUPERVISED
from rwkv_rlhf.options.policy import SFTRunOptions
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.tasks.sft import SFTTask

_SUMMARY = {"val/loss": "Validation loss, nats a token", "train/loss": "Training loss"}


def train(options: SFTRunOptions) -> SFTTask:
    session = Session(options)
    refuse_reward_model(options.model.base)
    rwkv, plan = session.prepare(SUPERVISED, Truncation(options.data.max_length, keep_eos=False))
    task = SFTTask(plan, rwkv)
    session.summarise(session.fit(task, {}), _SUMMARY)
    return task

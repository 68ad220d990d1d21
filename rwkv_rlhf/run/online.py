"""What the commands that train against a reward share."""

from pytorch_lightning.callbacks import LambdaCallback

from rwkv_rlhf.data.examples import Truncation
from rwkv_rlhf.data.kinds import PROMPT_ONLY
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.options.policy import OnlineOptions, OnlineRunOptions
from rwkv_rlhf.rewards import WeightedReward
from rwkv_rlhf.run.session import Session
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.tasks.online import OnlineTask
from rwkv_rlhf.tasks.task import Plan

_SUMMARY = {
    "first/score": "Score at the start",
    "train/score": "Score at the end",
    "val/score": "Score on held-out prompts",
    "train/kl": "KL from the start, nats a reply",
    "train/reply_length": "Reply length, tokens",
    "train/stop_rate": "Share of replies that stop",
}


class OnlineSession(Session):
    options: OnlineRunOptions
    needs_reference = True

    def prepare_policy(self, method: OnlineOptions) -> tuple[Backbone, Plan]:
        options = self.options
        room = options.data.max_length - options.sampling.max_new_tokens
        if room < 2:
            raise UserError(
                f"sampling.max_new_tokens ({options.sampling.max_new_tokens}) leaves no room for a "
                f"prompt in data.max_length ({options.data.max_length}). Raise that."
            )
        refuse_reward_model(options.model.base)
        rwkv, plan = self.prepare(PROMPT_ONLY, Truncation(room), method.iterations)
        if method.minibatches > plan.order.global_batch_size:
            raise UserError(
                f"An iteration has {plan.order.global_batch_size} prompts, too few for "
                f"{options.command}.minibatches ({method.minibatches}). Raise data.batch_size."
            )
        self.reward = WeightedReward(
            options.reward, plan.data.columns, options.model.trust_remote_code
        )
        return rwkv, plan

    def fit_policy(self, task: OnlineTask, identity: dict[str, object]) -> None:
        mover = LambdaCallback(
            on_train_start=lambda *_: self.reward.to(task.device, self.setup.weight_dtype)
        )
        metrics = self.fit(task, identity, mover)
        first = next((row["train/score"] for row in self.folder.rows if "train/score" in row), None)
        self.summarise(metrics | ({} if first is None else {"first/score": first}), _SUMMARY)

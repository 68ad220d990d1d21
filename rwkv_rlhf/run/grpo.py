"""`rwkv-rlhf grpo`"""

from rwkv_rlhf.options.policy import GRPORunOptions
from rwkv_rlhf.run.online import OnlineSession
from rwkv_rlhf.tasks.grpo import GRPOTask


def train(options: GRPORunOptions) -> GRPOTask:
    session = OnlineSession(options)
    rwkv, plan = session.prepare_policy(options.grpo)
    task = GRPOTask(plan, rwkv, session.reward, options.grpo, options.sampling)
    session.fit_policy(task, {})
    return task

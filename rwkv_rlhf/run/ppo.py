"""`rwkv-rlhf ppo`"""

from collections.abc import Sequence
from dataclasses import replace

from rwkv_rlhf import console
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.examples import Example, Truncation
from rwkv_rlhf.data.kinds import SUPERVISED
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import clone_sharing_weights, fingerprint
from rwkv_rlhf.models.reward_model import RewardModel
from rwkv_rlhf.options.policy import PPORunOptions
from rwkv_rlhf.rewards import WeightedReward
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.run.models import adapt
from rwkv_rlhf.run.online import OnlineSession
from rwkv_rlhf.tasks.ppo import PPOTask


def train(options: PPORunOptions) -> PPOTask:
    if options.ppo.kl_target and not options.ppo.kl_coef:
        raise UserError("ppo.kl_target adapts ppo.kl_coef by factors, so that must be above 0.")
    session = OnlineSession(options)
    rwkv, plan = session.prepare_policy(options.ppo)
    critic = _critic(options, session.reward, rwkv)
    shown = _demonstrations(options, rwkv)
    task = PPOTask(plan, rwkv, session.reward, options.ppo, options.sampling, critic, shown)
    session.fit_policy(
        task, {"the critic": fingerprint(critic.pred_reward) if critic else "a head"}
    )
    return task


def _critic(options: PPORunOptions, reward: WeightedReward, policy: Backbone) -> RewardModel | None:
    """A copy of the first reward model that can read the policy's tokens, or None for a head."""
    for weight, source in zip(reward.weights, reward.sources, strict=True):
        if options.ppo.critic == "head" or not weight or not isinstance(source, ModelReward):
            continue
        model = source.models[0]
        if _reads_alike(model, policy):
            critic = clone_sharing_weights(model)
            critic.rwkv.activation_checkpointing = options.model.activation_checkpointing
            if not source.normalize:
                critic.offset, critic.scale = 0.0, 1.0
            critic.scale /= weight
            adapt(critic.rwkv, replace(options.adapter, path=None))
            console.info(f"The critic starts as a copy of {source.name.partition(' and ')[0]}.")
            return critic
    if options.ppo.critic == "reward":
        raise UserError(
            "ppo.critic is reward, which needs one of our reward models with the policy's "
            "tokenizer, trained without padding. Name one, or set ppo.critic to head."
        )
    console.info("The critic is a new head on the policy.")
    return None


def _reads_alike(model: RewardModel, policy: Backbone) -> bool:
    knows_all = model.rwkv.architecture.vocab_size >= policy.architecture.vocab_size
    same = model.rwkv.chat_format.tokenizer.equals(policy.chat_format.tokenizer)
    return knows_all and same and model.args.padding == "skip"


def _demonstrations(options: PPORunOptions, policy: Backbone) -> Sequence[Example]:
    if not options.ppo.sft_data:
        return ()
    console.info(f"Mixing in the SFT loss on {options.ppo.sft_data}.")
    data = replace(options.data, train=[options.ppo.sft_data], val=[], val_fraction=0, columns={})
    limit = Truncation(data.max_length, keep_eos=False)
    return load_dataset(data, SUPERVISED, policy.chat_format, limit, options.seed).train

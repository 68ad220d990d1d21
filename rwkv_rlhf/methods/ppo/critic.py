"""Builds PPO's critic, as a copy of the reward model or as a value head on the policy."""

from dataclasses import replace

from torch import nn

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.ppo.options import PPORunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.factory import attach_adapter, set_trainable
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.rewards.weighted import WeightedReward


def build_critic(
    options: PPORunOptions, reward: WeightedReward, policy: Backbone
) -> RewardModel | ScalarHead:
    """Returns PPO's critic: a copy of a reward model, or a new value head on the policy.

    A reward model is copied only if it can read the policy's tokens, and the copy is rescaled to
    predict in the units of the weighted reward. A new head is initialised to zero.
    """
    for weight, source in zip(reward.weights, reward.sources, strict=True):
        if options.ppo.critic == "head" or not weight or not isinstance(source, ModelReward):
            continue
        if _can_read_tokens_of(source.models[0], policy):
            critic = clone_sharing_weights(source.models[0])
            if not source.normalize:
                critic.offset, critic.scale = 0.0, 1.0
            critic.scale /= weight
            set_trainable(critic.rwkv, replace(options.model, trainable=None))
            attach_adapter(critic.rwkv, replace(options.adapter, path=None))
            console.info(f"The critic starts as a copy of {source.name.partition(' and ')[0]}.")
            return critic
    if options.ppo.critic == "reward":
        raise UserError(
            "ppo.critic is reward, which needs an rwkv_rlhf reward model that has the policy's "
            "tokenizer, was trained without padding and is not a process reward model. Name one "
            "in reward.model, or set ppo.critic to head."
        )
    console.info("The critic is a new head on the policy.")
    value_head = ScalarHead(policy.architecture.width)
    nn.init.zeros_(value_head.weight)
    return value_head


def _can_read_tokens_of(model: RewardModel, policy: Backbone) -> bool:
    knows_all_ids = model.rwkv.architecture.vocab_size >= policy.architecture.vocab_size
    same_tokenizer = model.rwkv.chat_format.tokenizer.equals(policy.chat_format.tokenizer)
    reads_as_sampled = model.args.padding == "skip" and not model.reads_steps
    image_tokens = policy.chat_format.image_tokens
    same_images = image_tokens in (0, model.rwkv.chat_format.image_tokens)
    return knows_all_ids and same_tokenizer and reads_as_sampled and same_images

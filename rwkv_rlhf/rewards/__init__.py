"""Sources of reward. They are given text, so their tokenizers need not be the policy's."""

from rwkv_rlhf.rewards.weighted import WeightedReward

__all__ = ["WeightedReward"]

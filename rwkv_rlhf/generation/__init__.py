"""Batched generation on token ids, through the blocks that training uses."""

from rwkv_rlhf.generation.sampler import Prefill, Reply, Sampler

__all__ = ["Prefill", "Reply", "Sampler"]

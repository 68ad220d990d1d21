"""Batched generation on token ids, through the blocks that training uses."""

from rwkv_rlhf.sampling.sampler import Context, Reply, Sampler

__all__ = ["Context", "Reply", "Sampler"]

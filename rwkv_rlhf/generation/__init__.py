"""The generation engine, and `Policy` on top of it."""

from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Episode, Reply, Request

__all__ = ["Engine", "Episode", "Reply", "Request"]

"""The generation engine, and `Policy` on top of it."""

from rwkv_rlhf.generation.engine import Engine
from rwkv_rlhf.generation.requests import Episode, Reply, Request

__all__ = ["Engine", "Episode", "Reply", "Request"]

"""The generation engine, and `Policy` on top of it."""

from rwkv_rlhf.generation.engine import Engine
from rwkv_rlhf.generation.requests import Reply, Request

__all__ = ["Engine", "Reply", "Request"]

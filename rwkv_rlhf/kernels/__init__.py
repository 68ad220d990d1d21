"""RWKV's WKV operators on a packed batch. `recurrences.py` defines what they compute."""

from rwkv_rlhf.kernels.ops import wkv4, wkv6, wkv7
from rwkv_rlhf.kernels.registry import choose_backend, force_backend

__all__ = ["choose_backend", "force_backend", "wkv4", "wkv6", "wkv7"]

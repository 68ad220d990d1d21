"""The WKV operators on a packed batch. `reference.py` defines what they compute."""

from rwkv_rlhf.kernels.ops import choose_backend, wkv4, wkv6, wkv7

__all__ = ["choose_backend", "wkv4", "wkv6", "wkv7"]

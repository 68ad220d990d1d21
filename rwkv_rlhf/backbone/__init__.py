"""The RWKV language model."""

from rwkv_rlhf.backbone.architecture import Architecture
from rwkv_rlhf.backbone.model import RWKV

__all__ = ["RWKV", "Architecture"]

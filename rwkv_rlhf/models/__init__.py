"""The language models: RWKV, and others behind the same interface."""

from pathlib import Path

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.base import Backbone, State
from rwkv_rlhf.models.rwkv import RWKV
from rwkv_rlhf.models.transformer import Transformer, is_transformer
from rwkv_rlhf.storage.locate import locate

__all__ = ["RWKV", "Architecture", "Backbone", "State", "load_backbone_mmap"]


def load_backbone_mmap(
    source: str | Path, tokenizer: str | None = None, trust_remote_code: bool = False
) -> Backbone:
    """Whatever kind the source holds, as `RWKV.load_mmap` loads it."""
    if not is_transformer(path := locate(source)):
        return RWKV.load_mmap(source, tokenizer)
    if tokenizer:
        raise UserError(f"{source} is not RWKV, and brings its own tokenizer. Name no other.")
    return Transformer.load(path, trust_remote_code)

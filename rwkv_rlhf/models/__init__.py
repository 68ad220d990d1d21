"""The language models: RWKV, and others behind the same interface."""

from collections.abc import Callable, Sequence
from pathlib import Path

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.architecture import Architecture
from rwkv_rlhf.models.base import Backbone, State
from rwkv_rlhf.models.hf.model import Transformer, is_transformer
from rwkv_rlhf.models.rwkv.model import RWKV
from rwkv_rlhf.storage.locate import locate

__all__ = ["RWKV", "Architecture", "Backbone", "State", "control_tokens_of", "load_backbone_mmap"]


def load_backbone_mmap(
    source: str | Path, tokenizer: str | None = None, trust_remote_code: bool = False
) -> Backbone:
    """Whatever kind the source holds, as `RWKV.load_mmap` loads it."""
    if not is_transformer(path := locate(source)):
        return RWKV.load_mmap(source, tokenizer)
    if tokenizer:
        raise UserError(f"{source} is not RWKV, and brings its own tokenizer. Name no other.")
    return Transformer.load(path, trust_remote_code)


def control_tokens_of(
    sources: Sequence[str], trust_remote_code: bool, tokenizer: str | None = None
) -> Callable[[], list[str]]:
    """Returns a function that opens the first of the models, and gives its control tokens."""

    def control_tokens() -> list[str]:
        if not sources:
            return []
        model = load_backbone_mmap(sources[0], tokenizer, trust_remote_code)
        return model.chat_format.tokenizer.control_tokens

    return control_tokens

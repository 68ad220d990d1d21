"""The language models: RWKV, and Hugging Face transformers behind the same interface."""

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
    """Loads an RWKV or Hugging Face model, with its weights memory-mapped from their file."""
    if not is_transformer(path := locate(source)):
        return RWKV.load_mmap(source, tokenizer)
    if tokenizer:
        raise UserError(
            f"{source} is not RWKV and has its own tokenizer. Leave the tokenizer unset."
        )
    return Transformer.load(path, trust_remote_code)


def control_tokens_of(
    sources: Sequence[str], trust_remote_code: bool, tokenizer: str | None = None
) -> Callable[[], list[str]]:
    """Returns a function that loads the first model in `sources` and returns its control tokens."""

    def control_tokens() -> list[str]:
        if not sources:
            return []
        model = load_backbone_mmap(sources[0], tokenizer, trust_remote_code)
        return model.chat_format.tokenizer.control_tokens

    return control_tokens

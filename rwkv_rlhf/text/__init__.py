"""From text and conversations to token ids, and back."""

from rwkv_rlhf.text.codec import Codec
from rwkv_rlhf.text.messages import Message, Text, as_text
from rwkv_rlhf.text.tokenizers import (
    ByteTokenizer,
    ExtendedTokenizer,
    JsonTokenizer,
    Tokenizer,
    WorldTokenizer,
)

__all__ = [
    "ByteTokenizer",
    "Codec",
    "ExtendedTokenizer",
    "JsonTokenizer",
    "Message",
    "Text",
    "Tokenizer",
    "WorldTokenizer",
    "as_text",
]

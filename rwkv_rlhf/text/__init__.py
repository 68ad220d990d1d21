"""From text and conversations to token ids, and back."""

from rwkv_rlhf.text.codec import Codec
from rwkv_rlhf.text.messages import Message, Text, as_text
from rwkv_rlhf.text.tokenizers import ByteTokenizer, JsonTokenizer, Tokenizer, WorldTokenizer

__all__ = [
    "ByteTokenizer",
    "Codec",
    "JsonTokenizer",
    "Message",
    "Text",
    "Tokenizer",
    "WorldTokenizer",
    "as_text",
]

"""Turns text and conversations into token ids, and token ids back into text."""

from rwkv_rlhf.text.message_formats import as_text
from rwkv_rlhf.text.messages import Message, Text
from rwkv_rlhf.text.templates.chat_format import ChatFormat
from rwkv_rlhf.text.tokenizers import (
    ByteTokenizer,
    ExtendedTokenizer,
    JsonTokenizer,
    Tokenizer,
    WorldTokenizer,
)
from rwkv_rlhf.text.transcripts import as_prompt

__all__ = [
    "ByteTokenizer",
    "ChatFormat",
    "ExtendedTokenizer",
    "JsonTokenizer",
    "Message",
    "Text",
    "Tokenizer",
    "WorldTokenizer",
    "as_prompt",
    "as_text",
]

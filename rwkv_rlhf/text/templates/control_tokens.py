"""Keeps a control token that is typed inside a message from acting as one.

A chat template turns messages into one string, in which typed and real control tokens look alike.
So a break mark is inserted into each typed token before the template runs, and the two sides of the
mark are tokenised separately. The mark is a lone surrogate, which no user's text can hold.
"""

import re
from collections.abc import Callable, Collection

from rwkv_rlhf.text.messages import Message, map_texts
from rwkv_rlhf.text.tokenizers import Tokenizer

_BREAK = "\ud801"
# A model writes these tags in its replies, and none of them ends the turn.
_REPLY_TAGS = {"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"}
# Any start or end tokens, which plain text may have too, and then the first mark of a template:
# ChatML, Llama, Mistral, Gemma, GLM, DeepSeek, Command R, Nemotron, EXAONE and others.
_TEMPLATE_START = re.compile(
    r"(?:[\s\ufeff]|</?s>|(?i:<[be]os(?:_token)?>)|<\|\w*end_?of_?text\|>)*"
    r"(?!<\|\w*end_?of_?text\|>)"
    r"(<[|\uff5c][^<>\s]+>|\[\|\w+\|\]|\[INST\]|<<SYS>>|\[SYSTEM_PROMPT\]|\[gMASK\]|<start_of_turn>"
    r"|<(?:extra_id|SPECIAL)_\d+>(?=System|User))"
)


class TypedTokens:
    """Splits control tokens that are typed inside messages, so that they are tokenised as text."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._anywhere = _first_letters(tokens)
        self._in_a_reply = _first_letters(set(tokens) - _REPLY_TAGS)

    @classmethod
    def of_template(cls, tokenizer: Tokenizer, written: str = "") -> "TypedTokens":
        """Builds an instance for the reserved tokens and the control tokens that a template uses.

        The template's text is the tokenizer's own template plus `written`.
        """
        written += tokenizer.chat_template
        used = (token for token in tokenizer.control_tokens if token in written)
        return cls({*tokenizer.reserved_tokens, *used})

    def break_in(self, turn: Message) -> Message:
        """Returns the message with a break mark inside each control token, in every text field."""
        pattern = self._in_a_reply if turn.role == "assistant" else self._anywhere
        content = pattern.sub(rf"\g<0>{_BREAK}", turn.content)
        return map_texts(turn._replace(content=""), self._break)._replace(content=content)

    def _break(self, text: str) -> str:
        return self._anywhere.sub(rf"\g<0>{_BREAK}", text)


def encode_broken(text: str, encode: Callable[[str], list[int]]) -> list[int]:
    """Tokenises what a template wrote, so that each broken control token becomes plain text."""
    return [token for part in text.split(_BREAK) for token in encode(part)]


def opening_template_mark(text: str) -> str | None:
    """Returns the control token of a well-known chat template, if the text opens with one."""
    found = _TEMPLATE_START.match(text)
    return found[1] if found else None


def _first_letters(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each token, wherever the whole token stands."""
    rests: dict[str, list[str]] = {}
    for token in sorted(tokens):
        rests.setdefault(re.escape(token[0]), []).append(re.escape(token[1:]))
    patterns = (f"{first}(?={'|'.join(others)})" for first, others in rests.items())
    return re.compile("|".join(patterns) or "(?!)")

"""The templates: how a prompt and a response become the tokens that a model sees.

    chat     <end>System: …\\n\\nUser: …\\n\\nAssistant:    then     ` …<end>`
    plain    <end>prompt                                then     `response<end>`

The end token opens a text as it does in pre-training, where it parts the documents. Messages are
always shown as a chat; the template decides how text with no roles is shown.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from rwkv_rlhf.options.run import Template
from rwkv_rlhf.text.messages import Message, Text, as_messages
from rwkv_rlhf.text.tokenizers import Tokenizer


class Piece(NamedTuple):
    """Some tokens of a response, and whether they carry loss."""

    tokens: list[int]
    loss_mask: bool  # true for what the assistant says


@dataclass(frozen=True)
class ChatFormat:
    """A tokenizer and a template: all that decides how text becomes tokens."""

    tokenizer: Tokenizer
    template: Template | None = None  # None until a training run has resolved it

    def resolve(self, wanted: Template | None, has_roles: bool) -> "ChatFormat":
        """Decides, once for a run, whether it is a chat.

        The user's choice comes first. Then come messages in the input, and the model's own.
        """
        return replace(self, template=wanted or ("chat" if has_roles else self.template) or "plain")

    @property
    def is_chat(self) -> bool:
        """What `resolve` decided."""
        return self.template == "chat"

    @property
    def stop_strings(self) -> list[str]:
        """The texts that end a reply, as the end token does."""
        return ["\n\nUser:"] if self.is_chat else []

    def shows_roles(self, *texts: Text) -> bool:
        """Whether these are rendered as turns. Messages are, even outside a chat."""
        return self.is_chat or not all(isinstance(text, str) for text in texts)

    def encode_prompt(self, prompt: Text, with_roles: bool) -> list[int]:
        """All that the model sees before its reply."""
        if isinstance(prompt, str) and not with_roles:
            return [self.tokenizer.eos_token_id, *self.tokenizer.encode(prompt)]
        turns = as_messages(prompt, "user") if prompt else ()
        if turns[-1:] != (opening := (Message("assistant", ""),)):  # a transcript may end so
            turns += opening
        return [
            self.tokenizer.eos_token_id,
            *(token for piece in self._pieces(turns) for token in piece.tokens),
        ]

    def encode_response(self, response: Text, with_roles: bool, prompt: Text = "") -> list[Piece]:
        """A response may be several turns, and the user's are not the assistant's to say."""
        if isinstance(response, str) and not with_roles:
            pieces = [Piece(self.tokenizer.encode(response), True)]
        else:
            turns = as_messages(response, "assistant")
            pieces = list(self._pieces(turns))[turns[0].role == "assistant" :]
        return [*pieces, Piece([self.tokenizer.eos_token_id], True)]

    def _pieces(self, turns: tuple[Message, ...]) -> Iterator[Piece]:
        """The assistant also says the next speaker's name, which is how its turn stops."""
        texts, loss_mask = [], False
        for number, turn in enumerate(turns):
            texts.append((loss_mask, "\n\n" * (number > 0) + f"{turn.role.capitalize()}:"))
            loss_mask = turn.role == "assistant"
            texts.append((loss_mask, _words(turn)))
        for loss_mask, run in groupby(texts, key=lambda pair: pair[0]):
            yield Piece(self.tokenizer.encode("".join(text for _, text in run)), loss_mask)


def _words(message: Message) -> str:
    words = message.content.replace("\r\n", "\n").strip()
    if message.role != "assistant":  # a blank line would end the turn
        words = re.sub(r"\n{2,}", "\n", words)
    return f" {words}".rstrip()

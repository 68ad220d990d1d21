"""A Hugging Face model's own tokenizer and chat template."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.text.chat_format import ChatFormat, Piece
from rwkv_rlhf.text.messages import Message, Text, as_json, as_messages
from rwkv_rlhf.text.tokenizers import Tokenizer


class PretrainedTokenizer(Tokenizer):
    """Wraps a tokenizer of transformers."""

    name = "transformers"

    def __init__(self, inner: Any) -> None:
        self.inner, self.size, self.eos_token_id = inner, len(inner), inner.eos_token_id

    def encode(self, text: str) -> list[int]:
        return list(self.inner.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self.size]
        return str(self.inner.decode(known, clean_up_tokenization_spaces=False))

    def files(self) -> dict[str, bytes]:
        return self._files

    @cached_property
    def _files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            return {
                file.name: file.read_bytes()
                for file in sorted(Path(folder).iterdir())
                if file.is_file()
            }


@dataclass(frozen=True, kw_only=True)
class PretrainedChatFormat(ChatFormat):
    """Shows messages through the tokenizer's own chat template."""

    own: PretrainedTokenizer  # which has the template

    @cached_property
    def turn_end(self) -> str:
        """The special token that follows a reply. In a base model it is not the end token."""
        after = self._shown((Message("user", "?"), Message("assistant", "¶"))).rpartition("¶")[2]
        found = [
            token for token in self.own.inner.get_added_vocab() if token.strip() and token in after
        ]
        return str(min(found, key=after.index, default=self.own.inner.eos_token))

    @property
    def stop_strings(self) -> list[str]:
        differs = self.is_chat and self.turn_end != self.own.inner.eos_token
        return [self.turn_end] if differs else []

    def encode_prompt(self, prompt: Text, with_roles: bool) -> list[int]:
        if isinstance(prompt, str) and not with_roles:
            opening: list[int] = self.own.inner.encode("")  # the model's own, if it has one
            return [*opening, *self.tokenizer.encode(prompt)] or [self.tokenizer.eos_token_id]
        return self.tokenizer.encode(self._shown(_asked(prompt), open_turn=True))

    def encode_response(self, response: Text, with_roles: bool, prompt: Text = "") -> list[Piece]:
        if isinstance(response, str) and not with_roles:
            return super().encode_response(response, with_roles)
        asked, turns, end = _asked(prompt), as_messages(response, "assistant"), self.turn_end
        before, opening = self._shown(asked), self._shown(asked, open_turn=True)
        if not opening.startswith(before):  # some close a conversation with the end token
            before = before.removesuffix(self.own.inner.eos_token)
        header, rest = opening[len(before) :], self._shown(asked + turns)[len(before) :]
        pieces: list[tuple[str, bool]] = []
        for turn in (turn for turn in turns if turn.role == "assistant"):
            # A template may open a reply otherwise than it shows a finished one.
            opened = bool(header) and header in rest
            words = turn.content.strip().rpartition("</think>")[2].strip()
            first = rest.index(header) + len(header) if opened else rest.find(words)
            if first < 0 or (last := rest.find(end, first)) < 0:
                raise UserError(f"the chat template does not show a reply, and then {end}")
            pieces += [(rest[:first] * bool(pieces), False), (rest[first : last + len(end)], True)]
            rest = rest[last + len(end) :]
        return [Piece(self.tokenizer.encode(text), own) for text, own in [*pieces, (rest, False)]]

    def _shown(self, turns: tuple[Message, ...], open_turn: bool = False) -> str:
        try:
            shown: str = self.own.inner.apply_chat_template(
                as_json(turns), tokenize=False, add_generation_prompt=open_turn
            )
        except Exception as error:  # a template may raise anything
            raise UserError(f"the chat template refuses it: {first_line(error)}") from error
        return shown


def load_pretrained_chat_format(path: Path, trust_remote_code: bool) -> ChatFormat:
    """A Hugging Face model's own tokenizer and chat template."""
    import transformers

    try:
        inner = transformers.AutoTokenizer.from_pretrained(
            path, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # its errors are of many kinds
        raise UserError(f"Cannot load the tokenizer of {path}: {first_line(error)}.") from error
    if inner.eos_token_id is None or len(inner) < 16:
        raise UserError(f"{path} has no tokenizer with an end token.")
    own = PretrainedTokenizer(inner)
    return PretrainedChatFormat(own, "chat", own=own) if inner.chat_template else ChatFormat(own)


def _asked(prompt: Text) -> tuple[Message, ...]:
    turns = as_messages(prompt, "user")
    return turns[:-1] if turns[-1:] == (Message("assistant", ""),) else turns

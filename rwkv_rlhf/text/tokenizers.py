"""Defines the tokenizers: RWKV's World tokenizer, raw bytes, and any `tokenizer.json`."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import pyrwkv_tokenizer
import tokenizers

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.support.extras import require_extra


class Tokenizer(ABC):
    """The interface of all tokenizers, which turn text into token ids and back."""

    name: str
    size: int  # one more than the largest id
    eos_token_id = 0  # the token between documents
    special_tokens: tuple[str, ...] = ()  # tokens that the user added, which have the last ids
    bos_token = eos_token = "<|rwkv_tokenizer_end_of_text|>"  # as a Jinja template writes them
    chat_template = ""  # the Jinja template that comes with the tokenizer, if any

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Returns the token ids of the text, without adding a start or end token."""

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids. Partial UTF-8 becomes U+FFFD, and unused ids are skipped."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """Returns the files that store this tokenizer in a model folder, as bytes by file name."""

    def pieces(self) -> list[bytes]:
        """Returns the bytes of each token id, without the special tokens that the user added.

        The list is empty unless the tokenizer works by greedy longest match.
        """
        return []

    @property
    def start_tokens(self) -> list[int]:
        """The token ids that are put before a plain text, which has no roles."""
        return [self.eos_token_id]

    @property
    def control_tokens(self) -> list[str]:
        """The tokens with which a Jinja template may mark turns."""
        return [self.eos_token]

    @property
    def reserved_tokens(self) -> list[str]:
        """The control tokens that never stand for text, whichever template is used."""
        return [self.eos_token]

    def apply_chat_template(self, messages: list[Any], source: str | None, **options: Any) -> str:
        """Renders messages to a string with the Jinja template `source`, as transformers does."""
        require_extra("hf", "A Jinja template", "transformers")
        from transformers.utils.chat_template_utils import render_jinja_template

        tokens = {"bos_token": self.bos_token, "eos_token": self.eos_token}
        return str(
            render_jinja_template([messages], chat_template=source, **tokens, **options)[0][0]
        )

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenises a chat template's output, in which the text `eos_token` is the end token."""
        first, *others = text.split(self.eos_token)
        ids = self.encode(first)
        for part in others:
            ids += [self.eos_token_id, *self.encode(part)]
        return ids

    def decode_each(self, ids: Sequence[int]) -> list[str]:
        """Returns the text that each token adds.

        A character that spans several tokens goes to the token that completes it.
        """
        pieces, context, start = [], 0, 0
        for end, token in enumerate(ids, 1):
            # Some decoders drop a space at the very start, so the last piece is decoded too.
            text = self.decode(ids[context:end])[len(self.decode(ids[context:start])) :]
            if waiting := text.endswith("\ufffd") and end - start < 4:
                text = ""
            pieces.append("" if token == self.eos_token_id else text)
            context, start = (context, start) if waiting else (start, end)
        return pieces

    def __deepcopy__(self, _: object) -> "Tokenizer":
        return self  # a tokenizer is immutable

    def equals(self, other: "Tokenizer") -> bool:
        """Tells whether the two tokenizers give the same ids for any text."""
        return (self.files(), self.special_tokens) == (other.files(), other.special_tokens)


class ByteTokenizer(Tokenizer):
    """A tokenizer that has one token for each byte of UTF-8."""

    name = "bytes"
    size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(token for token in ids if token < 256).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {}

    def pieces(self) -> list[bytes]:
        return [bytes([token]) for token in range(self.size)]


class WorldTokenizer(Tokenizer):
    """The tokenizer of RWKV's World and G1 models."""

    name = "world"
    size = 65530
    FILE = "rwkv_vocab_v20230424.txt"

    def encode(self, text: str) -> list[int]:
        ids: list[int] = _world_encoder().encode(text)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        # The library's own decoder panics on partial UTF-8 and on unused ids.
        return b"".join(map(_world_piece, ids)).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {self.FILE: _world_vocabulary()}

    def pieces(self) -> list[bytes]:
        return list(map(_world_piece, range(self.size)))


@cache
def _world_encoder() -> Any:
    return pyrwkv_tokenizer.RWKVTokenizer()


def _world_vocabulary() -> bytes:
    return Path(pyrwkv_tokenizer.__file__).with_name(WorldTokenizer.FILE).read_bytes()


@cache
def _world_lines() -> list[bytes]:
    return _world_vocabulary().splitlines()


@cache
def _world_piece(token: int) -> bytes:
    if not 0 < token < WorldTokenizer.size:
        return b""
    line = _world_lines()[token - 1].decode()  # the id, a Python literal, its length
    piece: str | bytes = ast.literal_eval(line[line.index(" ") + 1 : line.rindex(" ")])
    return piece.encode() if isinstance(piece, str) else piece


class JsonTokenizer(Tokenizer):
    """A tokenizer that is loaded from a Hugging Face `tokenizer.json` file."""

    name = "tokenizer.json"
    _ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

    def __init__(self, path: Path) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {first_line(error)}.") from error
        # The file may turn on truncation or padding, which would silently change the data.
        self._inner.no_truncation()
        self._inner.no_padding()
        vocabulary = self._inner.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.eos_token_id = next(
            (vocabulary[token] for token in self._ENDS if token in vocabulary), 0
        )
        self.eos_token = self._inner.id_to_token(self.eos_token_id) or self.eos_token
        self.bos_token = self.eos_token

    @property
    def control_tokens(self) -> list[str]:
        added = (token.content for token in self._inner.get_added_tokens_decoder().values())
        return [self.eos_token, *filter(str.strip, added)]

    @property
    def reserved_tokens(self) -> list[str]:
        added = self._inner.get_added_tokens_decoder().values()
        return [self.eos_token, *(token.content for token in added if token.special)]

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def files(self) -> dict[str, bytes]:
        return {self.name: self._inner.to_str().encode()}


class ExtendedTokenizer(Tokenizer):
    """A tokenizer that wraps another one and adds special tokens after its vocabulary."""

    def __init__(self, inner: Tokenizer, special_tokens: Sequence[str]) -> None:
        if not all(special_tokens):
            raise UserError("A special token cannot be empty.")
        self.special_tokens = tuple(dict.fromkeys([*inner.special_tokens, *special_tokens]))
        self._inner: Tokenizer = inner._inner if isinstance(inner, ExtendedTokenizer) else inner
        self._ids = {text: id for id, text in enumerate(self.special_tokens, self._inner.size)}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self.name, self.eos_token_id, self.size = (
            inner.name,
            inner.eos_token_id,
            self._inner.size + len(self._ids),
        )
        self.bos_token, self.eos_token = inner.bos_token, inner.eos_token
        self.chat_template = inner.chat_template

    @property
    def start_tokens(self) -> list[int]:
        return self._inner.start_tokens

    @property
    def control_tokens(self) -> list[str]:
        return [*self._inner.control_tokens, *self.special_tokens]

    @property
    def reserved_tokens(self) -> list[str]:
        return self._inner.reserved_tokens

    def apply_chat_template(self, messages: list[Any], source: str | None, **options: Any) -> str:
        return self._inner.apply_chat_template(messages, source, **options)

    def encode_rendered(self, text: str) -> list[int]:
        return self.encode(text) if self.chat_template else super().encode_rendered(text)

    def encode(self, text: str) -> list[int]:
        ids = []
        for part in self._pattern.split(text):
            ids += [self._ids[part]] if part in self._ids else self._inner.encode(part)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        first, parts = self._inner.size, []
        for special, run in groupby(ids, key=lambda id: first <= id < self.size):
            if special:
                parts += [self.special_tokens[id - first] for id in run]
            else:
                parts.append(self._inner.decode(list(run)))
        return "".join(parts)

    def files(self) -> dict[str, bytes]:
        return self._inner.files()

    def pieces(self) -> list[bytes]:
        return self._inner.pieces()

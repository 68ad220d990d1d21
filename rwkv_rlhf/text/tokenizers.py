"""The tokenizers: World, bytes, and any `tokenizer.json`."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import pyrwkv_tokenizer
import tokenizers

from rwkv_rlhf.errors import UserError, first_line


class Tokenizer(ABC):
    name: ClassVar[str]
    size: int  # one more than the largest id
    end = 0  # the token between documents

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """Never fails: partial UTF-8 becomes U+FFFD, and an unused id becomes nothing."""

    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a model folder holds of this tokenizer."""


class ByteTokenizer(Tokenizer):
    name = "bytes"
    size = 256

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(each for each in ids if each < 256).decode(errors="replace")

    def files(self) -> dict[str, bytes]:
        return {}


class WorldTokenizer(Tokenizer):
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
    name = "tokenizer.json"
    _ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

    def __init__(self, path: Path) -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"{path} is not a tokenizer.json: {first_line(error)}.") from error
        # The file may ask for either, and would then change the data unseen.
        self._inner.no_truncation()
        self._inner.no_padding()
        vocabulary = self._inner.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.end = next((vocabulary[each] for each in self._ENDS if each in vocabulary), 0)

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def files(self) -> dict[str, bytes]:
        return {self.name: self._inner.to_str().encode()}

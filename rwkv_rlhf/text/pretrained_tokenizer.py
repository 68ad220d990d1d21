"""Wraps a Hugging Face model's own tokenizer and chat template."""

import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.text.templates.chat_format import ChatFormat
from rwkv_rlhf.text.tokenizers import Tokenizer


class PretrainedTokenizer(Tokenizer):
    """A `Tokenizer` that wraps a tokenizer from the transformers library."""

    name = "transformers"

    def __init__(self, inner: Any) -> None:
        self.inner, self.size, self.eos_token_id = inner, len(inner), inner.eos_token_id
        self.bos_token, self.eos_token = inner.bos_token or "", inner.eos_token
        self.chat_template = str(inner.chat_template or "")

    @cached_property
    def start_tokens(self) -> list[int]:
        return list(self.inner.encode(""))

    @cached_property
    def control_tokens(self) -> list[str]:
        return [token for token in self.inner.get_added_vocab() if token.strip()]

    @cached_property
    def reserved_tokens(self) -> list[str]:
        return [x.content for x in self.inner.added_tokens_decoder.values() if x.special]

    def apply_chat_template(self, messages: list[Any], source: str | None, **options: Any) -> str:
        return str(
            self.inner.apply_chat_template(
                messages, chat_template=source, tokenize=False, **options
            )
        )

    def encode(self, text: str) -> list[int]:
        return list(self.inner.encode(text, add_special_tokens=False, verbose=False))

    def encode_rendered(self, text: str) -> list[int]:
        return self.encode(text)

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


def load_pretrained_chat_format(path: Path, trust_remote_code: bool) -> ChatFormat:
    """Loads the tokenizer and chat template of a Hugging Face model folder as a `ChatFormat`."""
    import transformers

    try:
        inner = transformers.AutoTokenizer.from_pretrained(
            path, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the library raises many kinds of errors
        raise UserError(f"Cannot load the tokenizer of {path}: {first_line(error)}.") from error
    if inner.eos_token_id is None or len(inner) < 16:
        raise UserError(f"{path} has no tokenizer with an end token.")
    return ChatFormat(PretrainedTokenizer(inner), "chat" if inner.chat_template else None)

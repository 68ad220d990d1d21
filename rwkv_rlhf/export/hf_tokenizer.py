"""Exports a tokenizer as files that transformers' `AutoTokenizer` loads without custom code."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from rwkv_rlhf.export.chat_templates import jinja_template
from rwkv_rlhf.text.templates.chat_format import ChatFormat
from rwkv_rlhf.text.tokenizers import JsonTokenizer

# ByteLevel's alphabet: a printable byte maps to itself, and the others to code points from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)).difference(_PRINTABLE))
_AS_LETTERS = {byte: 256 + index for index, byte in enumerate(_OTHERS)}


def hf_tokenizer_files(chat_format: ChatFormat) -> dict[str, bytes]:
    """Returns the Hugging Face tokenizer files and the chat template, by file name."""
    ours = chat_format.tokenizer
    if pieces := ours.pieces():
        theirs = _longest_match_tokenizer(pieces, ours.eos_token)
    else:
        theirs = tokenizers.Tokenizer.from_str(ours.files()[JsonTokenizer.name].decode())
    theirs.add_special_tokens([ours.eos_token])
    theirs.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in ours.special_tokens])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), ours.eos_token),
    }
    return {
        JsonTokenizer.name: theirs.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
        "chat_template.jinja": jinja_template(chat_format).encode(),
    }


def _longest_match_tokenizer(pieces: Sequence[bytes], end_token: str) -> Any:
    """Builds a Hugging Face tokenizer that greedily takes the longest token, as World does.

    It matches with a regular expression, since WordPiece would take cubic time.
    """
    words = [piece.decode("latin-1").translate(_AS_LETTERS) for piece in pieces[1:]]
    vocabulary = {word: token for token, word in enumerate([end_token, *words])}
    tokenizer = tokenizers.Tokenizer(models.WordLevel(vocabulary, unk_token=end_token))
    trie: dict[str, Any] = {}
    for word in words:
        node = trie
        for letter in word:
            node = node.setdefault(letter, {})
        node[""] = {}
    as_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    longest = pre_tokenizers.Split(tokenizers.Regex(_pattern(trie)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([as_letters, longest])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pattern(trie: dict[str, Any]) -> str:
    """Converts a trie of tokens into a regular expression that matches the longest token.

    The key "" marks the end of a token, and is tried last.
    """
    branches = [
        (letter if letter.isalnum() or not letter.isascii() else f"\\x{ord(letter):02x}")
        + _pattern(rest)
        for letter, rest in trie.items()
        if letter
    ]
    branches += [""] * ("" in trie)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"

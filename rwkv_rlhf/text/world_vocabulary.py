"""Recognises a `tokenizer.json` that is RWKV's World tokenizer in another form.

RWKV's official folders store it as WordPiece, which takes cubic time. Those of rwkv-rs store it as
`RwkvTrie`, which only their fork of the tokenizers library reads.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from rwkv_rlhf.text.tokenizers import JsonTokenizer, Tokenizer, WorldTokenizer

# SHA-256 of tokens 1 to 65,529 in ByteLevel's alphabet, joined by newlines. Parsing World's own
# vocabulary file to compare with would take longer than loading a small model.
_DIGEST = "0908ecf61661a988d460bfabef88b0b9b99835c06685876edd8551bb8ca3ed45"


def read_tokenizer_json(path: Path) -> Tokenizer:
    """Loads a `tokenizer.json`, as the World tokenizer if it would give World's ids."""
    try:
        stored = json.loads(path.read_bytes())
        is_world = _takes_longest_match(stored) and _has_world_vocabulary(stored)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        is_world = False  # `JsonTokenizer` says what is wrong with the file
    return WorldTokenizer() if is_world else JsonTokenizer(path)


def _takes_longest_match(stored: dict[str, Any]) -> bool:
    """Tells whether the tokenizer greedily matches the bytes of the whole text, unchanged."""
    model, splitter = stored["model"], stored.get("pre_tokenizer") or {}
    if stored.get("normalizer") or any(token["id"] for token in stored.get("added_tokens", ())):
        return False
    if model["type"] == "RwkvTrie":
        return not splitter
    return bool(
        model["type"] == "WordPiece"
        and not model["continuing_subword_prefix"]
        and splitter["type"] == "ByteLevel"
        and not (splitter["use_regex"] or splitter["add_prefix_space"])
    )


def _has_world_vocabulary(stored: dict[str, Any]) -> bool:
    by_id = {token: word for word, token in stored["model"]["vocab"].items()}
    words = "\n".join(by_id.pop(token, "") for token in range(1, WorldTokenizer.size))
    # No text can match a placeholder, as it has a letter from beyond ByteLevel's alphabet.
    only_placeholders = all(max(word) > "\u0143" for token, word in by_id.items() if token)
    return only_placeholders and hashlib.sha256(words.encode()).hexdigest() == _DIGEST

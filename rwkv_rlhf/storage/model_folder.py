"""Reads and writes model folders, which hold `model.safetensors`, a tokenizer and `config.json`."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.ownership import find_foreign_files, refuse_foreign_files, write_manifest
from rwkv_rlhf.storage.weights import read_about, read_weights, write_weights
from rwkv_rlhf.support.json_files import check_format, read_json
from rwkv_rlhf.text import (
    ByteTokenizer,
    ChatFormat,
    ExtendedTokenizer,
    JsonTokenizer,
    Tokenizer,
    WorldTokenizer,
)
from rwkv_rlhf.text.templates.chat_format import LATEST_TEMPLATE_VERSION
from rwkv_rlhf.text.world_vocabulary import read_tokenizer_json

FORMAT_VERSION = 1
ADAPTER = "adapter"
# The second file takes the first's place in a folder that holds only what differs from a base.
WEIGHTS, WEIGHTS_BESIDE_BASE = "model.safetensors", "beside_base.safetensors"
_GENERATION_CONFIG = "generation_config.json"
# The files that count as ours in a model folder that has no manifest.
_UNLISTED_FILES = {"config.json", "model.safetensors", JsonTokenizer.name, WorldTokenizer.FILE}
_UNLISTED_FILES |= {"tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}
_UNLISTED_FILES |= {"vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model"}
_UNLISTED_FILES |= {f"{ADAPTER}/{name}.json" for name in ("adapter", "adapter_config")}
_UNLISTED_FILES |= {f"{ADAPTER}/{name}.safetensors" for name in ("adapter_model", "heads", "state")}


def model_files(chat_format: ChatFormat | None, config: dict[str, Any]) -> dict[str, bytes]:
    """Returns the contents of a model folder's `config.json` and tokenizer files, by file name."""
    text = {
        "tokenizer": chat_format and chat_format.tokenizer.name,
        "special_tokens": chat_format.tokenizer.special_tokens if chat_format else (),
        **(chat_format.as_stored() if chat_format else {"template": None}),
    }
    stored = json.dumps({"format_version": FORMAT_VERSION, **text, **config}, indent=2) + "\n"
    return {
        **(chat_format_files(chat_format) if chat_format else {}),
        "config.json": stored.encode(),
    }


def chat_format_files(chat_format: ChatFormat) -> dict[str, bytes]:
    """Returns the tokenizer files and any Jinja template and generation config, by file name."""
    files = dict(chat_format.tokenizer.files())
    if chat_format.jinja:
        files["chat_template.jinja"] = chat_format.jinja.encode()
    if chat_format.generation_config is not None:
        files[_GENERATION_CONFIG] = json.dumps(chat_format.generation_config, indent=2).encode()
    return files


@contextmanager
def writing_model(
    folder: Path,
    weights: Mapping[str, Tensor],
    files: Mapping[str, bytes],
    weights_file: str = WEIGHTS,
) -> Iterator[Path]:
    """Atomically writes a model folder with these weights and files.

    It yields the temporary folder before moving it into place, so that the caller can add files.
    Raises UserError if `folder` holds files that this package did not write.
    """
    fix = f"{folder} holds something other than a model folder, so name another."
    refuse_foreign_files(foreign_files_in_model_folder(folder), fix)
    with atomic.writing(folder) as staged:
        staged.mkdir()
        write_weights(staged / weights_file, weights)
        for name, data in files.items():
            (staged / name).write_bytes(data)
        yield staged
        write_manifest(staged)


def foreign_files_in_model_folder(folder: Path) -> list[Path]:
    """Returns the user's files that replacing `folder` with a new model would destroy."""
    try:
        config = read_config(folder)
    except UserError:
        config = {}
    remote_code = {file.name for file in folder.glob("*.py")} if "auto_map" in config else set()
    return find_foreign_files(folder, _UNLISTED_FILES | remote_code if config else ())


def read_config(path: Path) -> dict[str, Any]:
    """Returns a model folder's `config.json`, or {} for a file or another tool's folder."""
    config = read_json(path / "config.json") if (path / "config.json").is_file() else {}
    if "format_version" not in config:
        return {}
    check_format(path, config["format_version"], FORMAT_VERSION)
    return config


def read_chat_format(path: Path, vocab_size: int) -> ChatFormat | None:
    """Returns the tokenizer and chat settings that are stored with a model.

    If no tokenizer is stored, it is inferred from `vocab_size`: bytes for 256, and World for
    65,536. Otherwise the result is None.
    """
    name = (read_config(path) or _read_text_settings(path)).get("tokenizer")
    tokenizer: Tokenizer
    if name == JsonTokenizer.name:  # even with World's vocabulary, as added tokens follow its size
        tokenizer = JsonTokenizer(path / JsonTokenizer.name)
    elif not name and (path / JsonTokenizer.name).is_file():
        tokenizer = read_tokenizer_json(path / JsonTokenizer.name)
    elif name := name or {256: ByteTokenizer.name, 65536: WorldTokenizer.name}.get(vocab_size):
        tokenizer = load_tokenizer(name)
    else:
        return None
    return with_stored_settings(ChatFormat(tokenizer), path)


def with_stored_settings(chat_format: ChatFormat, path: Path) -> ChatFormat:
    """Returns `chat_format` with a model folder's special tokens, template and generation
    config."""
    config = _read_text_settings(path)
    if (path / _GENERATION_CONFIG).is_file():
        chat_format = replace(chat_format, generation_config=read_json(path / _GENERATION_CONFIG))
    if special_tokens := config.get("special_tokens"):
        chat_format = replace(
            chat_format, tokenizer=ExtendedTokenizer(chat_format.tokenizer, special_tokens)
        )
    if (version := (stored := chat_format.with_stored(config)).version) > LATEST_TEMPLATE_VERSION:
        raise UserError(f"{path} has version {version} of the chat template. Upgrade rwkv_rlhf.")
    return stored


def _read_text_settings(path: Path) -> dict[str, Any]:
    """Returns the `config.json` or .pth metadata that this package wrote, and otherwise {}."""
    file = path / "config.json"
    config = read_json(file) if file.is_file() else read_about(path)
    return {} if config.keys().isdisjoint(["format_version", "chat_format"]) else config


def load_tokenizer(source: str) -> Tokenizer:
    """Loads the tokenizer that `source` names: `world`, `bytes`, a path or a hub id."""
    for kind in (WorldTokenizer, ByteTokenizer):
        if source.lower() == kind.name:
            return kind()
    try:
        path = locate(source, (JsonTokenizer.name,))
    except UserError as error:
        raise UserError(f"A tokenizer is world, bytes, a path or a hub id. {error}") from error
    if not path.is_dir():
        return read_tokenizer_json(path)
    if chat_format := read_chat_format(path, vocab_size=0):
        return chat_format.tokenizer
    raise UserError(f"{path} holds no tokenizer.json.")


def is_reward_model(source: str) -> bool:
    """Returns whether the weights of the model at this path or hub id include a reward head."""
    return any("pred_reward." in name for name in read_weights(locate(source)))


def refuse_reward_model(source: str | None) -> None:
    """Raises UserError if `source` is a reward model, where a language model is needed.

    A reward model's backbone was trained without the language model head, so it cannot generate.
    """
    if source and is_reward_model(source):
        raise UserError(f"{source} is a reward model. Name a language model.")

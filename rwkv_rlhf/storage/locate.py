"""Turns what a user typed (a file, a folder, a hub id, or a hub id and file) into a local path."""

import re
from collections.abc import Sequence
from pathlib import Path

from rwkv_rlhf.errors import UserError, describe_missing_path, first_line
from rwkv_rlhf.storage.lightning_checkpoint import as_model_folder

_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".json", ".txt")
_HUB = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:[/:](?P<file>.+\.\w+))?")
_SMALL_FILES = ["config.json", "tokenizer*.json", "rwkv_vocab*.txt", "special_tokens_map.json"]
_SMALL_FILES += ["chat_template.jinja", "tokenizer.model", "vocab.*", "merges.txt", "*.py"]

# Tried in turn, so that one copy of the weights is fetched, and never a whole shelf of .pth files.
MODEL_FILES = (["model*.safetensors*"], ["pytorch_model*.bin*"])
TOKENIZER_FILES = (["tokenizer.json"],)


def locate(source: str | Path, wanted: Sequence[list[str]] = MODEL_FILES) -> Path:
    """Downloads what is on the hub. A checkpoint gives its model folder."""
    path = Path(source).expanduser()
    if str(source) and path.exists():
        if path.name == "model.safetensors" and path.with_name("config.json").is_file():
            return path.parent  # the config holds the template and the normalisation
        return path / "model" if (path / "checkpoint.json").is_file() else as_model_folder(path)
    hub = _HUB.fullmatch(source) if isinstance(source, str) else None
    if not hub or hub["repo"].endswith(_SUFFIXES):
        raise UserError(describe_missing_path(path))
    try:
        return _download(hub["repo"], hub["file"], wanted)
    except UserError:
        raise
    except Exception as error:  # the client's errors differ between its versions
        raise UserError(
            f"{describe_missing_path(path)} Nor could {hub['repo']} be fetched from the "
            f"Hugging Face hub: {first_line(error)}."
        ) from error


def _download(repo: str, file: str | None, wanted: Sequence[list[str]]) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    if file:
        return Path(hf_hub_download(repo, file))
    for patterns in wanted:
        folder = Path(snapshot_download(repo, allow_patterns=[*_SMALL_FILES, *patterns]))
        if any(folder.glob(patterns[0])):
            return folder
    raise UserError(f"The hub repository {repo} has no standard file. Name one: {repo}/FILE")

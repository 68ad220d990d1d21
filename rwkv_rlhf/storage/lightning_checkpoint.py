"""Loads a model from a checkpoint of a user's own Lightning Trainer, with or without DeepSpeed."""

import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from rwkv_rlhf.distributed.zero_checkpoint import is_zero_checkpoint, read_zero_checkpoint
from rwkv_rlhf.storage.weights import read_torch_file, write_weights

_KEY = "rwkv_rlhf_files"


def embed_model_files(checkpoint: dict[str, Any], files: Mapping[str, bytes]) -> None:
    """Stores a model's config and tokenizer files inside a Lightning checkpoint dict.

    They are stored as strings, so that `torch.load(weights_only=True)` can read them.
    """
    checkpoint[_KEY] = {name: data.decode("latin-1") for name, data in files.items()}


def as_model_folder(path: Path) -> Path:
    """Unpacks a Lightning checkpoint into a temporary model folder, and returns the folder.

    Any other path is returned unchanged.
    """
    if not (is_zero_checkpoint(path) or (path.is_file() and path.suffix == ".ckpt")):
        return path
    written = (path / "latest" if path.is_dir() else path).stat().st_mtime_ns
    folder = _unpack(path.resolve(), written)
    return Path(folder.name) if folder else path


@lru_cache(maxsize=8)  # the cache also keeps the temporary folders from being deleted
def _unpack(path: Path, written: int) -> tempfile.TemporaryDirectory[str] | None:
    weights, checkpoint = (
        read_zero_checkpoint(path) if path.is_dir() else (None, read_torch_file(path))
    )
    files = checkpoint.get(_KEY, {}) if isinstance(checkpoint, dict) else {}
    if weights is None and not files:
        return None
    temporary = tempfile.TemporaryDirectory(prefix="rwkv_rlhf-")
    folder = Path(temporary.name)
    for name, text in files.items():
        (folder / Path(name).name).write_bytes(text.encode("latin-1"))
    if weights is None:
        (folder / "pytorch_model.bin").symlink_to(path)
    else:
        copies = {name: tensor.clone() for name, tensor in weights.items()}
        write_weights(folder / "model.safetensors", copies)
    return temporary

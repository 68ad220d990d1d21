"""Turns what a user typed (a file, a folder, a hub id, or a hub id and file) into a local path."""

from functools import lru_cache
from pathlib import Path

from rwkv_rlhf.errors import UserError, describe_missing_path, first_line
from rwkv_rlhf.storage.checkpoint import Checkpoint
from rwkv_rlhf.storage.hub import download, parse_hub_name
from rwkv_rlhf.storage.lightning_checkpoint import as_model_folder

_SUFFIXES = (".pth", ".pt", ".bin", ".ckpt", ".safetensors", ".json", ".txt")

# Tried in order, so that only one copy of the weights is downloaded, and not every .pth in a repo.
_MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def locate(source: str | Path, main_files: tuple[str, ...] = _MODEL_FILES) -> Path:
    """Returns the local path of a model, which is downloaded first if `source` is a hub id.

    For a training checkpoint, it verifies and returns the checkpoint's model folder. `main_files`
    are the files to look for in a hub repository, in order of preference.
    """
    path = Path(source).expanduser()
    if str(source) and path.exists():
        if path.name == "model.safetensors" and path.with_name("config.json").is_file():
            return path.parent  # the config holds the template and the normalisation
        if not (checkpoint := Checkpoint(path)).metadata_file.is_file():
            return as_model_folder(path)
        written = [file.stat().st_mtime_ns for file in checkpoint.model_folder.glob("*")]
        _verify_model_once(path.resolve(), max(written, default=0))
        return checkpoint.model_folder
    name = parse_hub_name(source) if isinstance(source, str) else None
    if not name or name.repo.endswith(_SUFFIXES):
        raise UserError(describe_missing_path(path))
    try:
        return download(name, main_files)
    except UserError:
        raise
    except Exception as error:  # the client's errors differ between its versions
        raise UserError(
            f"{describe_missing_path(path)} Nor could {name.repo} be fetched from the "
            f"Hugging Face hub: {first_line(error)}."
        ) from error


@lru_cache
def _verify_model_once(checkpoint: Path, written: int) -> None:
    Checkpoint(checkpoint).verify(only="model/")


def folder_name(source: str) -> str:
    """Returns a short name for a model: the last part of its path or hub id, skipping `final`."""
    parts = [part for part in source.split("/") if part not in ("", "final")]
    return parts[-1] if parts else "model"

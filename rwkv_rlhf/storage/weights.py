"""Reads and writes state dicts. Reading never runs code from a file."""

import json
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file  # noqa: TID251
from torch import Tensor

from rwkv_rlhf.errors import UserError, join_first, unsafe_global
from rwkv_rlhf.storage.ownership import has_mark
from rwkv_rlhf.support.json_files import read_json

Weights = dict[str, Tensor]

_STANDARD = ("model.safetensors", "pytorch_model.bin")
_ABOUT = "rwkv_rlhf"


class LazyWeights(Mapping[str, Tensor]):
    """A state dict that computes each tensor when it is read, so that none need stay in memory."""

    def __init__(self, getters: Mapping[str, Callable[[], Tensor]]) -> None:
        self._getters = getters

    def __getitem__(self, name: str) -> Tensor:
        return self._getters[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._getters

    def __iter__(self) -> Iterator[str]:
        return iter(self._getters)

    def __len__(self) -> int:
        return len(self._getters)


def getters(weights: Mapping[str, Tensor]) -> dict[str, Callable[[], Tensor]]:
    """Returns a function for each tensor that reads it, from which to build `LazyWeights`."""
    return {name: partial(weights.__getitem__, name) for name in weights}


def write_weights(file: Path, weights: Mapping[str, Tensor]) -> None:
    """Writes a safetensors file, with the permissions that the umask gives any new file.

    `LazyWeights` are written in fp32, one tensor at a time.
    """
    if not isinstance(weights, LazyWeights):
        tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in weights.items()}
        file.touch()
        mode = file.stat().st_mode
        save_file(tensors, file, metadata={"format": "pt"})
        if file.stat().st_mode != mode:  # the library renames a private temporary file into place
            file.chmod(mode)
        return
    # The library needs all tensors at once. The format is a JSON header, which may be padded with
    # spaces, and then the data. So room is left for the header, and it is written last.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    room, end = 8 * (8 + sum(len(json.dumps(name)) // 8 + 20 for name in weights)), 0
    with file.open("wb") as output:
        output.seek(8 + room)
        for name, tensor in weights.items():
            data = tensor.detach().to("cpu", torch.float32).contiguous().numpy()
            start, end = end, end + output.write(data.data)
            header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, end]}
        output.seek(0)
        output.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))


def read_weights(path: Path) -> Weights:
    """Reads a state dict from a weights file or a model folder.

    The tensors may be memory-mapped, so copy them before the file can change.
    """
    if not path.is_dir():
        return _read_file(path)
    for name in _STANDARD:
        if (path / name).exists():
            return _read_file(path / name)
        if (index := path / f"{name}.index.json").exists():
            shards = sorted(set(read_json(index).get("weight_map", {}).values()))
            return {
                key: tensor for shard in shards for key, tensor in _read_file(path / shard).items()
            }
    found = sorted(file for file in path.iterdir() if file.suffix in (".pth", ".safetensors"))
    if len(found) == 1:
        return _read_file(found[0])
    if found:
        raise UserError(
            f"{path} holds several models. Name one: {join_first(list(map(str, found)))}"
        )
    hint = f" Did you mean {path / 'final'}?" if (path / "final").is_dir() else ""
    raise UserError(f"{path} holds no model.safetensors, pytorch_model.bin or .pth file.{hint}")


def read_torch_file(path: Path) -> Any:
    """Loads a safetensors or `torch.save` file that holds only tensors and plain values.

    Raises UserError if the file is corrupt, or holds a pickled object that could run code.
    """
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    try:
        if start[8:9] == b"{":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file can fail in any way
        if name := unsafe_global(error):
            raise UserError(
                f"{path} holds a Python object ({name}), and loading it could run code. "
                "Save the state dict alone."
            ) from error
        raise UserError(
            f"{path} is not a checkpoint, or is cut off or damaged. Download or copy it again."
        ) from error


def save_pth(file: Path, weights: Weights, about: dict[str, Any]) -> None:
    """Writes a state dict with `torch.save`. `about` goes into metadata that other tools ignore."""
    marked = OrderedDict(weights)
    vars(marked)["_metadata"] = {_ABOUT: about}
    with file.open("wb") as opened:
        torch.save(marked, opened)


def read_about(path: Path) -> dict[str, Any]:
    """Returns what `save_pth` stored beside the weights, or {} for any other path."""
    if has_mark(path, "PK", "archive/data.pkl"):  # how `torch.save` starts a file object
        with suppress(UserError, AttributeError, LookupError, TypeError, ValueError):
            return dict(read_torch_file(path)._metadata[_ABOUT])
    return {}


def _read_file(path: Path) -> Weights:
    value = read_torch_file(path)
    if isinstance(value, dict):
        value = value.get("state_dict", value)  # Lightning's wrapper
    if not isinstance(value, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in value.items()
    ):
        raise UserError(f"{path} does not hold a state dict: names, each with a tensor.")
    return value

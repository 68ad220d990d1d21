"""Helpers that copy, share and move a model's weights.

Until `materialize` is called, weights may be views of a memory-mapped file or of another model's
weights.
"""

import copy
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)
Dtypes = Mapping[torch.Tensor, torch.dtype]


def materialize(
    model: Model,
    device: torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    dtypes: Dtypes | None = None,
) -> Model:
    """Copies each parameter into its own memory, with the given device and dtype.

    `dtypes` holds the parameters that get another dtype. The model is changed in place, a layer at
    a time, and returned.
    """
    done = set[nn.Parameter]()
    for module in model.modules():
        if split := getattr(module, "split", None):  # of a `FrozenLinear`
            split(device)
        for x in set(module.parameters(recurse=False)) - done:
            own = (dtypes or {}).get(x, dtype) if x.is_floating_point() else x.dtype
            x.data = x.data.to(
                device or x.device, own, copy=True, memory_format=torch.contiguous_format
            )
            done.add(x)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device or buffer.device)
    return model


@contextmanager
def on_device(models: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Temporarily gives frozen models a copy of their weights on `device`.

    On exit the original tensors are restored, so nothing is copied back.
    """
    tensors = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.to(device)
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def clone_sharing_weights(model: Model) -> Model:
    """Returns a copy of the model that shares its weights, until either model is materialized."""
    shared = {
        id(parameter): nn.Parameter(parameter.data, parameter.requires_grad)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, shared)


def clone_without_weights(model: Model) -> Model:
    """Returns a copy of the model with empty, frozen parameters, to be filled in later."""
    empty = {id(parameter): nn.Parameter(torch.empty(0), False) for parameter in model.parameters()}
    return copy.deepcopy(model, empty)


def layer_units(module: nn.Module) -> list[nn.Module]:
    """Splits a model into modules that can be sharded or cast one at a time.

    These are the blocks, and each layer outside the blocks. A unit's weights are read only by its
    own `forward`.
    """
    if isinstance(module, nn.ModuleList):
        return list(module)
    if getattr(module, "is_layer_unit", False):
        return [module]
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    return [unit for child in children for unit in layer_units(child)] or [module]


def block_linears(model: nn.Module) -> dict[str, nn.Linear]:
    """Returns the linear layers of a language model's blocks by name, without any of LoRA's own."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and re.search(r"\.\d+\.", name)
        if not (name.startswith("vision.") or ".lora_" in name)
    }


def weights_digest(model: nn.Module) -> str:
    """Returns a short hash that identifies a model's weights.

    It hashes only a sample of each tensor, so that a large file is not read in full.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        flat = torch.empty(0, device="cpu") if tensor.is_meta else tensor.flatten()
        digest.update(name.encode() + flat[:: len(flat) // 61 + 1].float().numpy().tobytes())
    return digest.hexdigest()[:16]

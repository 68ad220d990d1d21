"""Helpers that copy, share and move a model's weights.

Until `materialize` is called, weights may be views of a memory-mapped file or of another model's
weights.
"""

import copy
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def materialize(
    model: Model, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Model:
    """Copies each parameter into its own memory, with the given device and dtype.

    The model is changed in place and returned.
    """
    for parameter in model.parameters():
        parameter.data = parameter.data.to(
            device or parameter.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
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


def weights_digest(model: nn.Module) -> str:
    """Returns a short hash that identifies a model's weights.

    It hashes only a sample of each tensor, so that a large file is not read in full.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        flat = tensor.flatten()
        digest.update(name.encode() + flat[:: len(flat) // 61 + 1].float().numpy().tobytes())
    return digest.hexdigest()[:16]

"""Where weights live. Until `materialize`, they may be views of a file or of another model."""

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
    """Gives each parameter memory of its own."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(
            device or parameter.device, dtype, copy=True, memory_format=torch.contiguous_format
        )
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device or buffer.device)
    return model


@contextmanager
def on_device(models: Iterable[nn.Module], device: torch.device) -> Iterator[None]:
    """Within it, frozen models compute from a copy there. Nothing needs to be copied back."""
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
    """A copy that shares the weights until either is materialized."""
    shared = {
        id(parameter): nn.Parameter(parameter.data, parameter.requires_grad)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, shared)


def clone_without_weights(model: Model) -> Model:
    """A copy whose parameters are empty, to be given their data later."""
    empty = {id(parameter): nn.Parameter(torch.empty(0), False) for parameter in model.parameters()}
    return copy.deepcopy(model, empty)


def layer_units(module: nn.Module) -> list[nn.Module]:
    """Each block, and each layer outside the blocks. Only its own `forward` reads its weights."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    if getattr(module, "is_layer_unit", False):
        return [module]
    children = [child for child in module.children() if any(True for _ in child.parameters())]
    return [unit for child in children for unit in layer_units(child)] or [module]


def weights_digest(model: nn.Module) -> str:
    """Tells models apart by a sample of each tensor, so that a large file is not read whole."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        flat = tensor.flatten()
        digest.update(name.encode() + flat[:: len(flat) // 61 + 1].float().numpy().tobytes())
    return digest.hexdigest()[:16]

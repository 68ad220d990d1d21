"""Chooses the device and the precision in which a model runs outside training."""

import torch
from torch import nn

from rwkv_rlhf.errors import UserError, first_line

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def best_device(name: str) -> torch.device:
    """Returns the named device, or raises UserError if it cannot be used.

    `auto` means CUDA if it is available, and otherwise the CPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} cannot be used: {first_line(error)}.") from error


def inference_dtype(
    model: nn.Module, device: torch.device, wanted: torch.dtype | str
) -> torch.dtype:
    """Returns the dtype that `wanted` names, for a model whose weights are as its file holds them.

    On a GPU, `auto` is the precision that the model was released or trained in. It is float32 on a
    CPU, and in place of bf16 on a GPU that lacks bf16, since both would be slow.
    """
    if wanted == "auto" and device.type == "cpu":
        return torch.float32
    if wanted == "auto":
        stored = max(model.parameters(), key=torch.numel).dtype
        trained_in = next(filter(None, (vars(x).get("trained_in") for x in model.modules())), None)
        dtype = stored if stored.itemsize == 2 else _DTYPES.get(trained_in or "", torch.float32)
        lacks_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        return torch.float32 if dtype == torch.bfloat16 and lacks_bf16 else dtype
    if (name := str(wanted).removeprefix("torch.")) not in _DTYPES:
        raise UserError(f"dtype cannot be {wanted}. It takes: auto, {', '.join(_DTYPES)}.")
    return _DTYPES[name]


def total_gpu_bytes(device: torch.device) -> int | None:
    """Returns a CUDA GPU's total memory, or None for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

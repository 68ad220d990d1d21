"""Chooses the device on which a model runs outside training."""

import torch

from rwkv_rlhf.errors import UserError, first_line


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


def total_gpu_bytes(device: torch.device) -> int | None:
    """Returns a CUDA GPU's total memory, or None for any other device."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None

"""Joins the shards of a checkpoint that Lightning's DeepSpeed strategy wrote."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rwkv_rlhf.errors import UserError, first_line, unsafe_global


def is_zero_checkpoint(path: Path) -> bool:
    """Returns whether `path` is a sharded DeepSpeed checkpoint folder."""
    return (path / "latest").is_file() and any(path.glob("*/*model_states.pt"))


def read_zero_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns a DeepSpeed checkpoint's fp32 weights, and everything else that Lightning stored.

    The files are loaded with `weights_only`, so no code in them is run.
    """
    if find_spec("deepspeed") is None:
        raise UserError(f"{path} is a DeepSpeed checkpoint. To read it: pip install deepspeed")
    from deepspeed.runtime.fp16 import loss_scaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils import zero_to_fp32
    from deepspeed.utils.tensor_fragment import fragment_address

    known: list[Any] = [ZeroStageEnum, fragment_address, (_enum_member, "builtins.getattr")]
    known += [loss_scaler.LossScaler, loss_scaler.DynamicLossScaler]
    known += [loss_scaler.LossScaleConfig, loss_scaler.LossScaleProfile]
    try:
        with (
            # DeepSpeed passes `weights_only=False`, which only this variable can override.
            mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"),
            torch.serialization.safe_globals(known),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            weights = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(path)
            tagged = path / (path / "latest").read_text().strip()
            rest = torch.load(zero_to_fp32.get_model_state_files(tagged)[0], "cpu")
    except Exception as error:  # a damaged shard can fail in any way
        cause = (
            f"it holds a Python object ({name}), and loading it could run code. If you trust "
            "it, allow that with torch.serialization.add_safe_globals"
            if (name := unsafe_global(error))
            else first_line(error)
        )
        raise UserError(f"Cannot read the DeepSpeed checkpoint {path}: {cause}.") from error
    # ZeRO-1 keeps its frozen weights only in the module's own state dict.
    return rest["module"] | weights, rest


def _enum_member(enum: type[Enum], name: str) -> Enum:
    """Looks up an enum member, as a safe stand-in for `getattr` when unpickling.

    Early Python 3.11 versions pickle enum members as calls to `getattr`, which could reach any
    code.
    """
    if not (isinstance(enum, type) and issubclass(enum, Enum)):
        raise TypeError(f"it asks for the attribute {name!r}, which could run code")
    return enum[name]

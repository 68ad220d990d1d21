"""Checks a run's options, and resolves them into what `config.yaml` holds."""

import glob
import re
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.factory import SIZES
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, optimizer_class
from rwkv_rlhf.options.dotted import as_list, get_option, option_types, replace_options
from rwkv_rlhf.options.reward_sources import BUILTIN_REWARDS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.redaction import HIDDEN
from rwkv_rlhf.storage.checkpoint import Checkpoint
from rwkv_rlhf.support.imports import is_label
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.training.setup.device_defaults import compiles_by_default, device_defaults
from rwkv_rlhf.training.setup.stored_options import resumed_defaults
from rwkv_rlhf.training.setup.trainer import TrainerSetup

Options = TypeVar("Options", bound=RunOptions)

_LR_FROM_SCRATCH = {"adalomo": 1e-3, "lomo": 5e-2}
_LR_FACTOR_BY_ADAPTER = {None: 1, "lora": 10, "state": 1000}
_NON_PATH_VALUES = (
    "world",
    "bytes",
    "scratch",
    "auto",
    "ddp",
    "fsdp",
    "deepspeed",
    *BUILTIN_REWARDS,
)  # even if a file has that name


def check_options(options: RunOptions) -> None:
    """Raises UserError for options that cannot go together. It reads no model and no data."""
    _check_python_objects_are_present(options)
    _check_secrets_are_present(options)
    options.check()
    optimizer_class(options.optim.name)
    if options.adapter.path and options.adapter.kind == "state":
        raise UserError("adapter.path continues LoRA. To go on with a state, use model.base.")
    if _adapter_kind(options) and not options.model.base:
        raise UserError("An adapter needs a trained model to adapt. Name one in model.base.")
    if _adapter_kind(options) and options.model.special_tokens:
        raise UserError(
            "model.special_tokens need their embeddings trained, and an adapter freezes those. "
            "Add them in a run without an adapter first."
        )
    if _adapter_kind(options) and (options.model.vision or options.model.trainable):
        raise UserError(
            "An adapter freezes the projector. Train that first, with no adapter; then name the "
            "result in model.base, and leave model.vision and model.trainable unset."
        )
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS:
        _check_fused_backward(options)


def fill_early_defaults(options: Options, resume_from: Checkpoint | None) -> Options:
    """What the Trainer and the data need resolved: from the device, or from the resumed run."""
    defaults = (
        resumed_defaults(resume_from, type(options)) if resume_from else device_defaults(options)
    )
    unset = {name: value for name, value in defaults.items() if get_option(options, name) is None}
    return replace_options(options, unset)


def resolve_options(
    options: Options,
    run_folder: Path,
    architecture: Architecture,
    chat_format: ChatFormat,
    setup: TrainerSetup,
) -> Options:
    """Fills in each default that depends on other options, the model or the data.

    Local paths become absolute, so that the result runs from any folder.
    """
    changes = {name: _absolute(get_option(options, name)) for name in options.input_options}
    changes |= {f"model.{name}": getattr(architecture, name) or None for name in SIZES}
    changes |= {
        "adapter.kind": _adapter_kind(options),
        "data.template": chat_format.template,
        "data.template_version": chat_format.version,
        "data.drop_earlier_reasoning": chat_format.drop_earlier_reasoning,
        "optim.lr": _default_lr(options) if options.optim.lr is None else options.optim.lr,
        "output_dir": str(run_folder.absolute()),
        "overwrite": False,
        "resume": None,
    }
    if options.model.compile is None:
        changes["model.compile"] = compiles_by_default(options, architecture, setup)
    return replace_options(options, changes).with_method_defaults()


def local_input_paths(options: RunOptions) -> list[Path]:
    """The files and folders on this machine that the run will read."""
    values = [
        value for name in options.input_options for value in as_list(get_option(options, name))
    ]
    return [found[0] for value in values if (found := _split_path_and_suffix(value))]


def _adapter_kind(options: RunOptions) -> str | None:
    return "lora" if options.adapter.path else options.adapter.kind


def _default_lr(options: RunOptions) -> float:
    if not options.model.base:
        return _LR_FROM_SCRATCH.get(options.optim.name, 5e-4)
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS or options.model.trainable == "projector":
        return 1e-3
    return float(f"{options.pretrained_lr * _LR_FACTOR_BY_ADAPTER[_adapter_kind(options)]:.3g}")


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_absolute, value))
    found = _split_path_and_suffix(value)
    return f"{found[0].absolute()}{found[1]}" if found else value


def _split_path_and_suffix(value: str | None) -> tuple[Path, str] | None:
    """The path in `file.py:name`, `file#part` or a glob, and the rest. None if it names no file."""
    if not value or value in _NON_PATH_VALUES:
        return None
    match = re.fullmatch(r"(.*?)((?<=\.py):[\w.]+|#[^#]*)?", value, re.DOTALL)
    assert match
    path = Path(match[1]).expanduser()
    return (path, match[2] or "") if path.exists() or glob.glob(str(path)) else None  # noqa: PTH207


def _check_python_objects_are_present(options: RunOptions) -> None:
    missing = [
        f"{name} was {value}"
        for name, kind in option_types(type(options)).items()
        if not is_dataclass(kind)
        for value in as_list(get_option(options, name))
        if is_label(value)
    ]
    if missing:
        raise UserError(
            f"The run had Python objects that config.yaml cannot hold: {'; '.join(missing)}. "
            "Pass each to train() again, or give its option another value."
        )


def _check_secrets_are_present(options: RunOptions) -> None:
    missing = [
        f"--{name}"
        for name, kind in option_types(type(options)).items()
        if not is_dataclass(kind) and HIDDEN in str(get_option(options, name))
    ]
    if missing:
        raise UserError(
            f"config.yaml stores {HIDDEN} in place of a key or a password. Give the whole value of "
            f"{' and '.join(missing)} again."
        )


def _check_fused_backward(options: RunOptions) -> None:
    why = f"{options.optim.name} updates during the backward pass and keeps no gradient, so it"
    if options.trainer.accumulate_grad_batches > options.minibatches or options.data.max_tokens:
        raise UserError(
            f"{why} cannot do gradient accumulation. Set trainer.accumulate_grad_batches to "
            f"{options.minibatches}, and leave data.max_tokens unset."
        )
    if options.trainer.precision in ("16-mixed", 16):
        raise UserError(f"{why} cannot undo an overflow of fp16. Use bf16-mixed or bf16-true.")

"""Resolves a run's options. Nothing else changes them, and `config.yaml` is the result.

An unset option takes its value from the resumed run, the device, the method, the model or the data.
Each of those only proposes values, by dotted name, and this module applies them.
"""

import glob
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY
from rwkv_rlhf.data.tokenized.batches import BatchPlan
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.factory import SIZES, attach_adapter, build_backbone
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.data_sources import path_of
from rwkv_rlhf.options.dotted import as_list, get_option, replace_options
from rwkv_rlhf.options.reward_sources import BUILTIN_REWARDS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.text.templates.settings import for_training
from rwkv_rlhf.training.checkpoints.fingerprint import steps_to_take, stored_split_seed
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup.components import build_profiler
from rwkv_rlhf.training.setup.device_defaults import compiles_by_default, device_defaults
from rwkv_rlhf.training.setup.stored_options import resumed_defaults
from rwkv_rlhf.training.setup.token_budget import why_batches_stay_whole
from rwkv_rlhf.training.setup.trainer import build_trainer

_LR_FROM_SCRATCH = {"adalomo": 1e-3, "lomo": 5e-2}
_LR_FACTOR_BY_ADAPTER = {None: 1, "lora": 10, "state": 1000}
# These values never name a path, even if a file has that name.
_KEYWORDS = {"world", "bytes", "scratch", "auto", "ddp", "fsdp", "deepspeed", *BUILTIN_REWARDS}


class ResolvedRun(NamedTuple):
    """The class of the run's LightningModule, and the two arguments that build it."""

    module_class: type[TrainingModule]
    context: RunContext
    backbone: Backbone


def resolve_run(
    method_name: str, module_class: type[TrainingModule], options: RunOptions, plan: TakeoverPlan
) -> ResolvedRun:
    """Builds the Trainer and loads the model and the data, since defaults depend on all three."""
    resumed = plan.resume_from
    defaults = resumed_defaults(resumed, type(options)) if resumed else device_defaults(options)
    options = _with_unset_filled(options, defaults)
    is_fused = options.optim.name in FUSED_BACKWARD_OPTIMIZERS
    setup = build_trainer(options.trainer, is_fused, build_profiler(options.trainer))
    module_class, chosen = module_class.specialize(options)
    options = replace_options(options, chosen)
    options.check()

    if module_class.trains_policy:
        refuse_reward_model(options.model.base)
    torch.manual_seed(options.seed)
    backbone = build_backbone(options.model)
    base_digest = weights_digest(backbone) if options.model.base else "new"
    attach_adapter(
        backbone, options.adapter, options.needs_reference_model, options.model.quantization
    )
    options = resolve_lengths(module_class, options, backbone)

    kind, truncation = module_class.dataset_kind_for(options), module_class.truncation(options)
    generates = kind is PROMPT_ONLY
    chat_format = for_training(backbone.chat_format, options.data, generates, options.thinking)
    chat_format = module_class.prepare_chat_format(options, chat_format)
    data = load_dataset(options.data, kind, chat_format, truncation, stored_split_seed(resumed))
    backbone.chat_format = data.chat_format

    defaults = options.method_defaults() | {
        "optim.lr": _default_lr(options),
        "model.compile": compiles_by_default(options, backbone.architecture, setup),
    }
    options = _with_unset_filled(options, defaults)
    options = replace_options(options, _values_to_store(options, backbone, plan.folder.path))
    batches = BatchPlan(
        batch_size=options.data.batch_size,
        accumulation_steps=options.trainer.accumulate_grad_batches,
        world_size=setup.trainer.world_size,
        seed=options.seed,
    )
    planned = _count_steps(options, batches.steps_per_epoch(len(data.train)))
    steps = steps_to_take(options, planned, resumed)
    fills_steps = generates or data.mixture is not None
    context = RunContext(
        method_name, options, data, batches, steps, planned, setup, base_digest, fills_steps
    )
    return ResolvedRun(module_class, context, backbone)


def resolve_lengths(
    module_class: type[TrainingModule], options: RunOptions, backbone: Backbone
) -> RunOptions:
    """Fills in the limits on length, which depend on the kind of model and on its thinking."""
    thinks = backbone.chat_format.thinking if options.thinking is None else options.thinking
    options = replace_options(options, options.reply_lengths(bool(thinks)))
    can_cut = not why_batches_stay_whole(options, backbone)
    length = module_class.default_max_length(options, can_cut)
    options = _with_unset_filled(options, {"data.max_length": length})
    options.check()
    return options


def _with_unset_filled(options: RunOptions, defaults: dict[str, Any]) -> RunOptions:
    unset = {name: value for name, value in defaults.items() if get_option(options, name) is None}
    return replace_options(options, unset)


def _values_to_store(options: RunOptions, backbone: Backbone, folder: Path) -> dict[str, Any]:
    """Returns the resolved option values for `config.yaml`, keyed by dotted name.

    Local paths become absolute, so that the config works from any directory.
    """
    values = {name: _absolute(get_option(options, name)) for name in options.input_options}
    values |= {f"model.{name}": getattr(backbone.architecture, name) or None for name in SIZES}
    return values | {
        "adapter.kind": options.adapter.trained_kind,
        "data.template": backbone.chat_format.template,
        "data.template_version": backbone.chat_format.version,
        "data.drop_earlier_reasoning": backbone.chat_format.drop_earlier_reasoning,
        "output_dir": str(folder.absolute()),
        "overwrite": False,
        "resume": None,
    }


def _count_steps(options: RunOptions, steps_per_epoch: int) -> int:
    """Returns the run's length in steps: the lowest step or epoch limit, by default one epoch."""
    limits = [options.step_limit, options.trainer.max_steps]
    if options.trainer.max_epochs is not None:
        limits.append(options.trainer.max_epochs * steps_per_epoch)
    return min((x for x in limits if x is not None and x >= 0), default=steps_per_epoch)


def local_input_paths(options: RunOptions) -> list[Path]:
    """Returns the local files and folders that the run will read."""
    values = [
        value for name in options.input_options for value in as_list(get_option(options, name))
    ]
    return [found[0] for value in values if (found := _split_path_and_suffix(path_of(value)))]


def _default_lr(options: RunOptions) -> float:
    if not options.model.base:
        return _LR_FROM_SCRATCH.get(options.optim.name, 5e-4)
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS or options.model.trainable == "projector":
        return 1e-3
    return float(
        f"{options.pretrained_lr * _LR_FACTOR_BY_ADAPTER[options.adapter.trained_kind]:.3g}"
    )


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_absolute, value))
    if isinstance(value, dict):  # a data source
        return value | {"path": _absolute(value["path"])}
    found = _split_path_and_suffix(value)
    return f"{found[0].absolute()}{found[1]}" if found else value


def _split_path_and_suffix(value: str | None) -> tuple[Path, str] | None:
    """Splits `file.py:name`, `file#part` or a glob into its path and its suffix.

    It returns None if the value does not name an existing local path.
    """
    if not value or value in _KEYWORDS:
        return None
    match = re.fullmatch(r"(.*?)((?<=\.py):[\w.]+|#[^#]*)?", value, re.DOTALL)
    assert match
    path = Path(match[1]).expanduser()
    return (path, match[2] or "") if path.exists() or glob.glob(str(path)) else None  # noqa: PTH207

"""One training run, from its options to its closing summary. The same for every method.

All that can be checked is checked before `fit`, and the run folder is only locked until then.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from rwkv_rlhf import console
from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY
from rwkv_rlhf.data.tokenized.batches import BatchPlan
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels import force_backend
from rwkv_rlhf.models.factory import attach_adapter, build_backbone
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.runs.takeover import TakeoverPlan, lock_run_folder, plan_takeover
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.text.templates.settings import for_training
from rwkv_rlhf.training.checkpoints.callback import CheckpointCallback, steps_to_take
from rwkv_rlhf.training.checkpoints.fingerprint import (
    check_resumable,
    compute_run_fingerprint,
    stored_split_seed,
)
from rwkv_rlhf.training.fit import fit
from rwkv_rlhf.training.module import RunContext, TrainingModule
from rwkv_rlhf.training.setup import components
from rwkv_rlhf.training.setup.device_defaults import allow_tf32
from rwkv_rlhf.training.setup.resolve import (
    check_options,
    fill_early_defaults,
    local_input_paths,
    resolve_options,
)
from rwkv_rlhf.training.setup.startup_report import print_startup_report
from rwkv_rlhf.training.setup.token_budget import longest_example_tokens
from rwkv_rlhf.training.setup.trainer import TrainerSetup, build_trainer, quiet_libraries


@dataclass(frozen=True)
class Run:
    """A run that has ended well."""

    final: Path
    """The trained model's folder."""
    summary: dict[str, float]
    """The last value of each metric."""


@quiet_libraries()
def run_training(method_name: str, module_class: type[TrainingModule], options: RunOptions) -> Run:
    """Raises UserError for bad input, TrainingError if it fails, and Interrupted on a signal."""
    check_options(options)
    folder = RunFolder.from_options(options, method_name)
    with lock_run_folder(folder), force_backend(options.model.kernel):
        takeover = plan_takeover(folder, options, local_input_paths(options))
        options = fill_early_defaults(options, takeover.resume_from)
        with allow_tf32(bool(options.trainer.tf32)):
            return _train(method_name, module_class, options, takeover)


def _train(
    method_name: str,
    module_class: type[TrainingModule],
    options: RunOptions,
    takeover: TakeoverPlan,
) -> Run:
    folder, resume_from = takeover.folder, takeover.resume_from
    user_callbacks = components.build_callbacks(options.trainer)
    user_loggers = components.build_loggers(options.trainer, folder.logs)
    fused_backward = options.optim.name in FUSED_BACKWARD_OPTIMIZERS
    setup = build_trainer(
        options.trainer, fused_backward, components.build_profiler(options.trainer)
    )

    module, base_fingerprint = _build_module(method_name, module_class, options, takeover, setup)
    components.check_early_stopping(user_callbacks, bool(module.context.data.val))
    _check_token_budget(module)
    fingerprint = compute_run_fingerprint(module, base_fingerprint)
    logger = RunFolderLogger(folder, setup.trainer, module.context.total_steps)
    if resume_from:
        check_resumable(resume_from, module, fingerprint)
        try:
            module.load_training_state(resume_from.read_metadata().training_state)
        except KeyError as error:
            raise resume_from.damage_error(
                f"checkpoint.json lacks the key {error}. Rename it, and --resume auto skips it"
            ) from None
        if earlier_run := RunFolder.containing(resume_from.path):
            logger.load_history(earlier_run, module.completed_steps)
        console.info(f"Going on from {resume_from.path}.")
    elif options.resume:
        console.info(f"{folder.path} has no checkpoint yet, so this run starts anew.")
    print_startup_report(module)

    checkpointing = CheckpointCallback(module, takeover, fingerprint)
    fit(module, logger, checkpointing, takeover, user_callbacks, user_loggers)
    _print_summary(module, logger, checkpointing.best.since)
    return Run(folder.final.absolute(), logger.last_values())


def _build_module(
    method_name: str,
    module_class: type[TrainingModule],
    options: RunOptions,
    takeover: TakeoverPlan,
    setup: TrainerSetup,
) -> tuple[TrainingModule, str]:
    """Also returns the fingerprint of the starting weights."""
    module_class, options = module_class.specialize(options)
    if module_class.trains_policy:
        refuse_reward_model(options.model.base)
    torch.manual_seed(options.seed)
    backbone = build_backbone(options.model)
    base_fingerprint = weights_digest(backbone) if options.model.base else "new"
    attach_adapter(backbone, options.adapter, options.needs_reference_model)
    truncation = module_class.truncation(options)
    kind = module_class.dataset_kind_for(options)
    chat_format = for_training(
        backbone.chat_format, options.data, kind is PROMPT_ONLY, options.thinking
    )
    chat_format = module_class.prepare_chat_format(options, chat_format)
    data = load_dataset(
        options.data, kind, chat_format, truncation, stored_split_seed(takeover.resume_from)
    )
    backbone.chat_format = data.chat_format

    options = resolve_options(
        options, takeover.folder.path, backbone.architecture, data.chat_format, setup
    )
    schedule = BatchPlan(
        batch_size=options.data.batch_size,
        accumulation_steps=options.trainer.accumulate_grad_batches,
        world_size=setup.trainer.world_size,
        seed=options.seed,
        max_tokens=options.data.max_tokens or None,
    )
    planned = _count_steps(options, schedule.steps_per_epoch(len(data.train)))
    total_steps = steps_to_take(options, planned, takeover.resume_from)
    context = RunContext(method_name, options, data, schedule, total_steps, planned, setup)
    return module_class(context, backbone), base_fingerprint


def _count_steps(options: RunOptions, steps_per_epoch: int) -> int:
    """The first limit that is reached. With none, one epoch."""
    limits = [options.step_limit, options.trainer.max_steps]
    if options.trainer.max_epochs is not None:
        limits.append(options.trainer.max_epochs * steps_per_epoch)
    return min(
        (limit for limit in limits if limit is not None and limit >= 0), default=steps_per_epoch
    )


def _check_token_budget(module: TrainingModule) -> None:
    budget = module.options.data.max_tokens
    if budget and (needed := longest_example_tokens(module)) > budget:
        raise UserError(
            f"One record can take {needed:,} tokens, and data.max_tokens is {budget:,}. "
            "Raise it, or lower data.max_length."
        )


def _print_summary(module: TrainingModule, logger: RunFolderLogger, since: int) -> None:
    """Rows from before step `since` were measured otherwise, and so are not compared."""
    if not console.is_rank_zero():
        return
    folder, step = logger.folder, module.completed_steps
    if step < (planned := module.context.planned_steps):
        console.info(f"A callback stopped the run at step {step} of {planned}.")
    if module.skipped_updates:
        console.info(
            f"{module.skipped_updates} updates were skipped: they were not finite.", "yellow"
        )
    if (best := folder.best_checkpoint(since)) and best.path != folder.checkpoint(step).path:
        console.info(f"{module.monitor.name} was best at {best.path}, which loads as a model too.")
    history = [row for row in logger.rows if row["step"] >= min(since, step)]
    header, *rows = module.summary_table(history)
    console.out.print(console.table(list(map(str, header)), rows))
    for warning in module.closing_warnings(history):
        console.info(f"Warning: {warning}", "yellow")
    console.info(f"The model is in {folder.final}, and the curves are beside it.")

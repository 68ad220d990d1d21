"""Runs Lightning's `Trainer.fit` on a module, with the run's callbacks and loggers."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

import torch
import yaml
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar
from pytorch_lightning.loggers import Logger

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.distributed.collectives import all_gather_object, any_rank
from rwkv_rlhf.errors import Interrupted, TrainingError, UserError
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.compilation import BlockCompiler
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.training.checkpoints.callback import (
    CheckpointCallback,
    StoppedBySignalError,
    is_unknown_monitor_error,
)
from rwkv_rlhf.training.checkpoints.saving import load_checkpoint
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.progress import StepProgressBar
from rwkv_rlhf.training.setup.components import guard_hooks
from rwkv_rlhf.training.setup.memory import RunModels, estimate_memory
from rwkv_rlhf.training.setup.placement import place_models
from rwkv_rlhf.training.setup.startup_report import print_memory_report
from rwkv_rlhf.training.setup.token_budget import (
    choose_budget,
    free_device_bytes,
    why_batches_stay_whole,
)
from rwkv_rlhf.training.setup.trainer import COLLECTIVE_TIMEOUT


def fit(
    module: TrainingModule,
    logger: RunFolderLogger,
    checkpointing: CheckpointCallback,
    takeover: TakeoverPlan,
    user_callbacks: Sequence[Callback],
    user_loggers: Sequence[Logger],
) -> None:
    """Trains from `module.completed_steps` on, and writes `final/`."""
    trainer = module.context.trainer_setup.trainer
    callbacks = [_StartupCallback(logger, takeover), checkpointing, *user_callbacks]
    has_own_bar = any(isinstance(callback, ProgressBar) for callback in user_callbacks)
    if module.options.trainer.enable_progress_bar and not has_own_bar:
        callbacks.append(StepProgressBar(module.context, module.progress_bar_metrics))
    trainer.callbacks = callbacks  # type: ignore[attr-defined]
    trainer.loggers = [*user_loggers, logger]  # `trainer.logger` is the first
    _configure_loop(trainer, module.context, module.completed_steps)
    module.prepare_models()
    module.throughput.watch(module.backbone, module.backbones)
    if module.options.model.compile:
        BlockCompiler().compile(block for model in module.backbones for block in model.blocks)
    try:
        with compat.no_copy_to_host_at_teardown(module), guard_hooks(user_callbacks, user_loggers):
            trainer.fit(module.train())
    except (StoppedBySignalError, RuntimeError) as error:
        if checkpointing.stop_signal:
            saved = logger.folder.checkpoint(module.completed_steps).path
            raise Interrupted(
                f"Stopped at step {module.completed_steps}, and saved {saved}. "
                "To resume, run the same command with --resume auto.",
                checkpointing.stop_signal,
            ) from None
        if not (isinstance(error, TrainingError) or is_unknown_monitor_error(error)):
            raise
        raise TrainingError(
            f"Stopped after step {module.completed_steps}. {error}{checkpointing.recovery_hint}"
        ) from error
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning exits on Ctrl-C
            raise KeyboardInterrupt from None
        raise


def _configure_loop(trainer: Trainer, context: RunContext, step: int) -> None:
    compat.restore_progress(trainer, step, step // context.steps_per_epoch)
    if context.total_steps > step:  # else Lightning would skip the fit, and so `final/`
        compat.set_max_steps(trainer, context.total_steps)
    if context.data.val:
        trainer.val_check_interval = context.steps_between_validations
        trainer.check_val_every_n_epoch = None
    else:
        trainer.limit_val_batches = 0


def _tokens_per_segment(module: TrainingModule) -> float:
    """Returns the mean length of a packed segment, in an even sample of the training data."""
    train = module.context.data.train
    examples = [train[index] for index in range(0, len(train), len(train) // 256 + 1)]
    segments = sum(1 + len(x.responses) if len(x.responses) > 1 else 1 for x in examples)
    return sum(map(module.max_example_tokens, examples)) / segments


class _StartupCallback(Callback):
    """Does the setup that needs the process group, before the first step.

    It places the models, loads any checkpoint and prepares the run folder.
    """

    def __init__(self, logger: RunFolderLogger, takeover: TakeoverPlan) -> None:
        self.logger, self.takeover = logger, takeover

    def setup(self, _: Trainer, module: TrainingModule, stage: str) -> None:  # type: ignore[override]
        context, setup = module.context, module.context.trainer_setup
        options, device = context.options, context.device
        free = min(all_gather_object(free_device_bytes(device, setup.trainer.num_devices)))
        others = [sum(x.nbytes for x in y.parameters()) for y in module.place_frozen_models()]
        models = RunModels(
            module,
            module.backbone.head if module.trains_policy else None,
            others,
            options.offloads_rewards,
            module.generation_bytes(),
            options.keeps_last_good_weights,
            _tokens_per_segment(module),
        )
        on_cpu, can_cut = (
            device.type != "cuda",
            not why_batches_stay_whole(options, module.backbone),
        )
        estimate = partial(estimate_memory, models, setup, options.optim.name, on_cpu=on_cpu)
        whole_tokens = 0 if can_cut else module.longest_example_tokens()
        budget = module.budget = choose_budget(options, estimate, free, on_cpu, whole_tokens)
        limit = budget.max_tokens or None
        # Such a loss stays exact if the micro-batch stays as it is, and is only cut into chunks.
        if not (can_cut and options.loss_depends_on_microbatches):
            # The estimate leaves out a vision encoder, and a custom loss may compare records.
            keeps_size = options.loss_depends_on_microbatches or options.loss
            merges = bool(limit) and not (keeps_size or module.backbone.vision)
            batch_plan = replace(context.batch_plan, max_tokens=limit, merges=merges)
            module.context = replace(context, batch_plan=batch_plan)
        for model in module.backbones:
            model.activation_checkpointing = budget.activation_checkpointing
            if can_cut and model.has_fixed_state:
                model.chunking = Chunking(limit, in_lockstep=setup.zero_stage >= 2)
        print_memory_report(module.context, budget, free, module.max_example_tokens)
        place_models(module, setup)

    def on_fit_start(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        folder = self.logger.folder
        compat.set_collective_timeout(
            trainer.strategy, COLLECTIVE_TIMEOUT
        )  # for DeepSpeed's groups
        with torch.no_grad(), trainer.precision_plugin.val_step_context():
            module.prepare_reference()
        if self.takeover.resume_from:
            load_checkpoint(self.takeover.resume_from, module.weight_updater)
        trainer.strategy.barrier()  # every rank has checked the folder as it was
        if trainer.is_global_zero:
            config = hide_in_options(asdict(module.options))
            # These two were chosen late, and a resumed run must keep them.
            config["data"]["max_tokens"] = module.budget.max_tokens
            config["model"]["activation_checkpointing"] = module.budget.activation_checkpointing
            self.takeover.carry_out(yaml.safe_dump(config, sort_keys=False))
            self.logger.start_writing()
            for logger in trainer.loggers:
                logger.log_hyperparams(config)
        trainer.strategy.barrier()
        is_sharded = module.context.trainer_setup.zero_stage > 0
        if is_sharded and any_rank(not folder.wait_until_visible(), module.device):
            raise UserError(
                "Every node writes its own shards, so output_dir must be shared by all."
            )
        module.start_clock(self.logger.last_values().get("seconds", 0))

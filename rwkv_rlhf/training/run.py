"""Runs one training run of any method, from its options to its closing summary.

Everything that can be checked is checked before `fit`. Until then, the run folder is locked but
otherwise left unchanged.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels import force_backend
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.runs.takeover import TakeoverPlan, lock_run_folder, plan_takeover
from rwkv_rlhf.training.checkpoints.best_value import BestValue, choose_monitor
from rwkv_rlhf.training.checkpoints.callback import CheckpointCallback
from rwkv_rlhf.training.checkpoints.fingerprint import (
    check_resumable,
    compute_run_fingerprint,
)
from rwkv_rlhf.training.checkpoints.verification import SavedModelVerifier
from rwkv_rlhf.training.fit import fit
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup import components
from rwkv_rlhf.training.setup.checks import check_options
from rwkv_rlhf.training.setup.device_defaults import allow_tf32
from rwkv_rlhf.training.setup.resolve import local_input_paths, resolve_run
from rwkv_rlhf.training.setup.startup_report import print_startup_report
from rwkv_rlhf.training.setup.token_budget import why_batches_stay_whole
from rwkv_rlhf.training.setup.trainer import quiet_libraries


@dataclass(frozen=True)
class Run:
    """The result of a training run that finished successfully."""

    final: Path
    """The trained model's folder."""
    summary: dict[str, float]
    """The last value of each metric."""


@quiet_libraries()
def run_training(method_name: str, module_class: type[TrainingModule], options: RunOptions) -> Run:
    """Trains with the given method and options, and returns the finished `Run`.

    It raises UserError for bad input, TrainingError if training fails, and Interrupted on a stop
    signal.
    """
    check_options(options)
    folder = RunFolder.from_options(options, method_name)
    with lock_run_folder(folder):
        takeover = plan_takeover(folder, options, local_input_paths(options))
        if options.resume and not takeover.resume_from:
            console.info(f"{folder.path} has no checkpoint yet, so this run starts from step 0.")
        callbacks = components.build_callbacks(options.trainer)
        loggers = components.build_loggers(options.trainer, folder.logs)
        module_class, context, backbone = resolve_run(method_name, module_class, options, takeover)
        with (
            allow_tf32(bool(context.options.trainer.tf32)),
            force_backend(options.model.kernel, context.device),
        ):
            return _train(module_class(context, backbone), takeover, callbacks, loggers)


def _train(
    module: TrainingModule,
    takeover: TakeoverPlan,
    user_callbacks: Sequence[Callback],
    user_loggers: Sequence[Logger],
) -> Run:
    folder, resume_from, context = takeover.folder, takeover.resume_from, module.context
    components.check_early_stopping(user_callbacks, bool(context.data.val))
    _check_token_budget(module)
    monitor = choose_monitor(context, module.monitor, module.val_metric_names)
    fingerprint = compute_run_fingerprint(context, module.backbone, module.fixed_on_resume())
    logger = RunFolderLogger(folder, context.trainer_setup.trainer, context.total_steps)
    if resume_from:
        check_resumable(resume_from, context, fingerprint)
        try:
            module.load_training_state(resume_from.read_metadata().training_state)
        except KeyError as error:
            raise resume_from.damage_error(
                f"checkpoint.json lacks the key {error}. Rename it, and --resume auto skips it"
            ) from None
        if earlier_run := RunFolder.containing(resume_from.path):
            logger.load_history(earlier_run, module.completed_steps)
        console.info(f"Resuming from {resume_from.path}.")
    print_startup_report(context, module, module.backbone)

    settings = module.monitor_settings()
    if monitor != module.monitor:  # a stored run's criterion has no direction
        settings = [*settings, monitor.mode]
    best = BestValue(context, monitor, settings, takeover)
    module.backbone.trained_in = str(context.trainer_setup.compute_dtype).removeprefix("torch.")
    verifier = None
    if context.trainer_setup.trainer.is_global_zero:
        verifier = SavedModelVerifier(context, module.model, module.probe_outputs)
    checkpointing = CheckpointCallback(context, logger, fingerprint, best, verifier)
    fit(module, logger, checkpointing, takeover, user_callbacks, user_loggers)
    _print_summary(module, logger, monitor.name, best.since)
    return Run(folder.final.absolute(), logger.last_values())


def _check_token_budget(module: TrainingModule) -> None:
    budget = module.options.data.max_tokens
    reason = why_batches_stay_whole(module.options, module.backbone)
    if budget and reason and (needed := module.longest_example_tokens()) > budget:
        raise UserError(
            f"One record can take {needed:,} tokens, and data.max_tokens is {budget:,}. It cannot "
            f"be cut into chunks, since {reason}. Raise data.max_tokens, or lower data.max_length."
        )


def _print_summary(
    module: TrainingModule, logger: RunFolderLogger, monitor: str, since: int
) -> None:
    """Prints the closing table, any warnings and the model's location, on rank 0.

    Metrics from before step `since` are left out, because they were measured on other validation
    data or with another objective.
    """
    if not console.is_rank_zero():
        return
    folder, step = logger.folder, module.completed_steps
    if step < (planned := module.context.planned_steps):
        console.info(f"A callback stopped the run at step {step} of {planned}.")
    if module.skipped_updates:
        console.info(
            f"{module.skipped_updates} updates were skipped: their gradients were not finite.",
            "yellow",
        )
    if (best := folder.best_checkpoint(since)) and best.path != folder.checkpoint(step).path:
        console.info(f"{monitor} was best at {best.path}, which loads as a model too.")
    history = [row for row in logger.rows if row["step"] >= min(since, step)]
    header, *rows = module.summary_table(history)
    console.out.print(console.table(list(map(str, header)), rows))
    for warning in module.closing_warnings(history):
        console.info(f"Warning: {warning}", "yellow")
    console.info(f"The model is in {folder.final}, and the curves are beside it.")

"""The user's own Lightning callbacks, loggers and profiler, from YAML or from Python."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from inspect import signature
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from jsonargparse import ArgumentParser
from pytorch_lightning import Callback, callbacks, loggers, profilers
from pytorch_lightning.loggers import Logger
from pytorch_lightning.profilers import Profiler

from rwkv_rlhf.errors import UserError, did_you_mean, without_stop_iteration
from rwkv_rlhf.options.dotted import as_list
from rwkv_rlhf.options.run import Component, TrainerOptions
from rwkv_rlhf.redaction import hide_in_source, hide_known, remember_secrets
from rwkv_rlhf.support.imports import PythonObject, import_object

_LOGGER_NAMES = {
    "tensorboard": "TensorBoardLogger",
    "wandb": "WandbLogger",
    "mlflow": "MLFlowLogger",
    "comet": "CometLogger",
    "csv": "CSVLogger",
}
_PROFILER_NAMES = {
    "simple": "SimpleProfiler",
    "advanced": "AdvancedProfiler",
    "pytorch": "PyTorchProfiler",
}
# These would change what the run itself must control for a resume to be exact.
_REFUSED_CALLBACKS = {
    callbacks.Checkpoint: "Set checkpoint.every, checkpoint.keep and checkpoint.keep_best.",
    callbacks.GradientAccumulationScheduler: "Set trainer.accumulate_grad_batches.",
    callbacks.BatchSizeFinder: "Set data.batch_size, and data.max_tokens to bound the memory.",
    callbacks.LearningRateFinder: "Set optim.lr.",
    callbacks.StochasticWeightAveraging: "Average the checkpoints' models after the run.",
}


def build_callbacks(options: TrainerOptions) -> list[Callback]:
    """Builds the callbacks in `trainer.callbacks`, refusing any that would break exact resumes."""
    built = [
        _instantiate("trainer.callbacks", spec, Callback, callbacks, {})
        for spec in as_list(options.callbacks)
    ]
    for callback in built:
        for refused, fix in _REFUSED_CALLBACKS.items():
            if isinstance(callback, refused):
                raise UserError(
                    f"trainer.callbacks cannot take {type(callback).__name__}, as the run does "
                    f"that job itself so that it can resume exactly. {fix}"
                )
    return built


def build_loggers(options: TrainerOptions, default_folder: Path) -> list[Logger]:
    """Builds the loggers in `trainer.logger`, which by default write to `default_folder`."""
    return [
        _instantiate("trainer.logger", spec, Logger, loggers, _LOGGER_NAMES, default_folder)
        for spec in as_list(options.logger)
    ]


def build_profiler(options: TrainerOptions) -> Profiler | None:
    """Builds the profiler in `trainer.profiler`, or returns None if that option is unset."""
    if options.profiler is None:
        return None
    profiler: Profiler = _instantiate(
        "trainer.profiler", options.profiler, Profiler, profilers, _PROFILER_NAMES
    )
    return profiler


def check_early_stopping(user_callbacks: Sequence[Callback], has_validation: bool) -> None:
    """Raises UserError if an EarlyStopping callback monitors a metric that will never be logged."""
    for callback in user_callbacks:
        if not isinstance(callback, callbacks.EarlyStopping):
            continue
        stage, _, name = callback.monitor.replace("eval", "val", 1).partition("_")
        if stage in ("train", "val") and len(user_callbacks) == 1:  # another might log it
            raise UserError(
                f"EarlyStopping monitors {callback.monitor}, but here that metric is named "
                f"{stage}/{name}."
            )
        if callback.monitor.startswith("val/") and not has_validation:
            raise UserError(
                f"EarlyStopping monitors {callback.monitor}, and there is no validation data. "
                "Set data.val or data.val_fraction."
            )


@contextmanager
def guard_hooks(
    user_callbacks: Sequence[Callback], user_loggers: Sequence[Logger]
) -> Iterator[None]:
    """Turns a StopIteration in a user's callback or logger into an error, within this context.

    Lightning would otherwise take it for the end of the data.
    """
    hooks: list[tuple[object, str]] = [(logger, "log_metrics") for logger in user_loggers]
    hooks += [
        (callback, name)
        for callback in user_callbacks
        for name, default in vars(Callback).items()
        if name.startswith("on_") and getattr(getattr(callback, name), "__func__", None) != default
    ]
    with ExitStack() as stack:
        for owner, name in hooks:
            guarded = without_stop_iteration(getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, guarded))
        yield


def _instantiate(
    option: str,
    spec: Component,
    base_class: type,
    package: ModuleType,
    short_names: Mapping[str, str],
    default_folder: Path | None = None,
) -> Any:
    """Builds the object with jsonargparse, which checks the class and its arguments' types."""
    if isinstance(spec, PythonObject):
        if not isinstance(spec.value, base_class):
            raise UserError(
                f"{option} needs a {base_class.__name__}, and got {type(spec.value).__name__}. "
                "Import it from pytorch_lightning, not from lightning."
            )
        return spec.value
    spec = {"class_path": spec} if isinstance(spec, str) else spec
    path, arguments = str(spec.get("class_path")), spec.get("init_args") or {}
    found = _find_class(option, short_names.get(path, path), package, short_names)
    remember_secrets(arguments)  # the object may repeat them in an error at any later time
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(base_class, "component", fail_untyped=False)
    try:
        named = signature(found).parameters
        folder_name = "offline_directory" if found is loggers.CometLogger else "save_dir"
        if default_folder and (folder_name in named or found is loggers.CometLogger):
            arguments = {folder_name: str(default_folder)} | arguments
        described = spec | {
            "class_path": f"{found.__module__}.{found.__qualname__}",
            "init_args": {name: value for name, value in arguments.items() if name in named},
            "dict_kwargs": {name: value for name, value in arguments.items() if name not in named},
        }
        return parser.instantiate(parser.parse_object({"component": described})).component
    except Exception as error:  # the class's own checks raise errors of many kinds
        cause = hide_in_source(hide_known(" ".join(str(error).split()), spec))
        raise UserError(
            f"{option} cannot build {path} from its class_path and init_args: {cause:.500}"
        ) from None


def _find_class(option: str, path: str, package: ModuleType, short_names: Mapping[str, str]) -> Any:
    if "." in path or ":" in path:
        # Lightning's docs use `lightning.pytorch`, whose classes `pytorch_lightning` also has.
        renamed = path.startswith("lightning.pytorch.")
        return import_object(
            path.replace("lightning.pytorch", "pytorch_lightning", 1) if renamed else path
        )
    if path not in package.__all__:
        known = [*short_names, *package.__all__]
        raise UserError(
            f"{option} takes {', '.join([*short_names, 'a class_path'])}, and not {path!r}."
            f"{did_you_mean(path, known)}"
        )
    return getattr(package, path)

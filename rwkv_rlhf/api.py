"""Defines `train()`, which runs any training command from Python."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, get_origin

import numpy as np

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.launch import find_method, parse_run_options, run_method
from rwkv_rlhf.options.data_sources import DataSource, SourceOptions
from rwkv_rlhf.options.dotted import as_list, flatten, get_option, option_types, replace_options
from rwkv_rlhf.support.arguments import checked
from rwkv_rlhf.support.imports import PythonObject, is_label
from rwkv_rlhf.training.run import Run

# Objects given for these are added to what the config names. All others replace it.
_ADDITIVE_OPTIONS = ("trainer.callbacks", "trainer.logger")
_OBJECT_OPTIONS = (
    "loss",
    "reward.function",
    "reward.monitor",
    "tools.functions",
    "tools.environment",
    "trainer.profiler",
    *_ADDITIVE_OPTIONS,
)


@checked
def train(
    method: str,
    config: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    *,
    train_data: Any = None,
    val_data: Any = None,
    reward_functions: Any = None,
    tools: Any = None,
    environment: Any = None,
    loss: Callable[..., Any] | str | None = None,
    callbacks: Any = None,
    logger: Any = None,
) -> Run:
    """Runs a training command, and returns a `Run` with the final model's folder and metrics.

    Args:
        method: `sft`, `rm`, `dpo`, `kto`, `ppo`, `grpo` or `distill`.
        config: The path of a YAML file of options, as for `--config`.
        options: Option values by dotted or nested name, such as `{"optim.lr": 1e-5}`. They
            override `config`.
        train_data: A path or hub id, a list of those, a list of dicts, or a `datasets.Dataset`.
            In a list of paths, a source may also be `{"path": ..., "weight": 3, "columns": {...}}`,
            and its `path` may be a list of dicts or a `datasets.Dataset`.
        val_data: Validation data, in the same forms as `train_data`. If unset, a part of the
            training data is held out.
        reward_functions: Functions that return one reward per completion. As in TRL, they are
            called as `f(prompts=..., completions=..., **columns)`.
        tools: Functions that the model may call, with type hints and docstrings.
        environment: The class of a multi-turn environment, with `reset` and `step` methods.
        loss: A custom loss, which is a pure function that replaces the method's objective.
        callbacks: Lightning callbacks.
        logger: A Lightning logger, or several.

    Raises:
        UserError: If an option, a file or an argument is invalid.
        TrainingError: If training has to stop. The message says what was saved.
        KeyboardInterrupt: On Ctrl-C, after a checkpoint has been saved.
    """
    options_class = find_method(method).options_class
    types = option_types(options_class)
    given = flatten(options or {}, types)
    arguments = {
        "data.train": ("train_data", train_data),
        "data.val": ("val_data", val_data),
        "reward.function": ("reward_functions", reward_functions),
        "tools.functions": ("tools", tools),
        "tools.environment": ("environment", environment),
        "loss": ("loss", loss),
        "trainer.callbacks": ("callbacks", callbacks or None),
        "trainer.logger": ("logger", logger or None),
    }
    objects = {
        name: given.pop(name)
        for name in list(given)
        if _holds_objects(name, given[name], options_class.input_options)
    }
    for name, (argument, value) in arguments.items():
        if value is None:
            continue
        if name not in types:
            raise UserError(f"{method} takes no {argument}.")
        if name in objects or (name in given and name not in _ADDITIVE_OPTIONS):
            raise UserError(f"Give {argument} or the option {name}, and not both.")
        objects[name] = value

    overrides = {name: _as_yaml_value(name, value) for name, value in given.items()}
    flags = ["--config", os.fspath(config)] if config else []
    parsed = parse_run_options(method, flags, overrides, also_given=list(objects))
    changes: dict[str, Any] = {}
    for name, value in objects.items():
        specs = _as_specs(name, value)
        if name in _ADDITIVE_OPTIONS:
            changes[name] = [
                spec for spec in as_list(get_option(parsed, name)) if not is_label(spec)
            ] + specs
        else:
            changes[name] = specs if get_origin(types[name]) is list else specs[0]
    return run_method(method, replace_options(parsed, changes))


def _is_data(name: str) -> bool:
    return name.endswith(("data.train", "data.val", "_data"))


def _holds_objects(name: str, value: Any, input_options: Sequence[str]) -> bool:
    if _is_data(name) and name in input_options:
        return not all(isinstance(item, str | Path) for item in as_list(value))
    return name in _OBJECT_OPTIONS and not all(
        isinstance(item, str | dict) for item in as_list(value)
    )


def _as_specs(name: str, value: Any) -> list[Any]:
    """Converts the Python objects given for an option into a list of option values.

    Paths and importable objects become strings. Other objects are wrapped in `PythonObject`.
    """
    items = as_list(value)
    if not _is_data(name):
        return [_as_spec(item) for item in items]
    if name.startswith("data.") and _lists_sources(items):
        return [_as_source(name, item) for item in items]
    return [_as_path(value)]


def _lists_sources(items: list[Any]) -> bool:
    """Tells whether a list holds sources of data, and not rows, which may have a `path` column."""
    keys = option_types(SourceOptions).keys()

    def is_source(item: Any) -> bool:
        if not isinstance(item, Mapping):
            return isinstance(item, str | Path)
        # A row needs text, so an unknown key that holds a number is a typo in a source.
        is_known = (key in keys or isinstance(value, Number) for key, value in item.items())
        return not keys.isdisjoint(item) and all(is_known)

    may_be_source = (is_source(x) or (isinstance(x, Mapping) and "path" in x) for x in items)
    return all(may_be_source) and any(map(is_source, items))


def _as_source(name: str, item: Any) -> DataSource:
    if not isinstance(item, Mapping):
        return _as_path(item)
    return {
        key: _as_path(value) if key == "path" else _as_yaml_value(f"{key} in {name}", value)
        for key, value in item.items()
    }


def _as_path(data: Any) -> str:
    if isinstance(data, str | Path):
        return os.fspath(data)
    # The data is read more than once.
    return PythonObject(list(data) if isinstance(data, Iterator) else data)


def _as_spec(item: Any) -> Any:
    if isinstance(item, str | dict):
        return item
    if isinstance(item, Path):
        return os.fspath(item)
    module, name = getattr(item, "__module__", "__main__"), getattr(item, "__qualname__", "")
    imported = sys.modules.get(module)
    is_importable = module != "__main__" and getattr(imported, "__spec__", None)
    return (
        f"{module}:{name}"
        if is_importable and getattr(imported, name, None) is item
        else PythonObject(item)
    )


def _as_yaml_value(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_yaml_value(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_yaml_value(name, item) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise UserError(f"{name} cannot be a {type(value).__name__}. Give it as a config file would.")

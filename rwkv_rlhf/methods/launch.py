"""The one path from what a user gives to a training run, for the commands and for `train()`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.methods import METHODS, Method
from rwkv_rlhf.options.dotted import get_option
from rwkv_rlhf.options.parsing import given_names, parse
from rwkv_rlhf.options.run import RunOptions

if TYPE_CHECKING:
    from rwkv_rlhf.engine.run import Run


def find_method(name: str) -> Method:
    """From the registry. Raises UserError if it is not there."""
    if name not in METHODS:
        known = ", ".join(METHODS)
        raise UserError(f"{name} is no method.{did_you_mean(name, METHODS)} There are: {known}.")
    return METHODS[name]


def parse_run_options(
    method_name: str,
    arguments: Sequence[str],
    overrides: Mapping[str, Any] | None = None,
    also_given: Sequence[str] = (),
) -> RunOptions:
    """On a resume, the stored run's options take the place of the defaults.

    `overrides` are by dotted name. `also_given` names options that the caller will set itself.
    """
    options_class = find_method(method_name).options_class
    options = parse(method_name, options_class, arguments, overrides=overrides)
    if not options.resume:
        return options
    from rwkv_rlhf.engine.stored_options import find_stored_config, inherited_options

    if not (config := find_stored_config(options, method_name)):
        return options
    given = given_names(options_class, arguments).union(overrides or (), also_given)
    inherited = inherited_options(config, options_class, given)
    resumed = parse(method_name, options_class, arguments, inherited, overrides)
    kept = [
        f"{name} {get_option(resumed, name)}"
        for name in inherited
        if get_option(resumed, name) != get_option(options, name)
    ]
    if kept:
        console.info(f"Kept from {config}: {join_first(kept, 20, '; ')}.")
    return resumed


def run_method(method_name: str, options: RunOptions) -> "Run":
    """Trains. Only here are torch and Lightning imported."""
    from rwkv_rlhf.engine.run import run_training

    return run_training(method_name, find_method(method_name).module_class, options)

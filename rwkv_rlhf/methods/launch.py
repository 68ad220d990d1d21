"""The one path from what a user gives to a training run, for the commands and for `train()`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, did_you_mean, join_first
from rwkv_rlhf.methods import METHODS, Method
from rwkv_rlhf.options.dotted import get_option
from rwkv_rlhf.options.parsing import given_names, parse
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.redaction import hide_in_options

if TYPE_CHECKING:
    from rwkv_rlhf.training.run import Run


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
    # What is printed must have the preset's values too, so that comes last.
    quiet = [argument for argument in arguments if not argument.startswith("--print_config")]
    options = parse(method_name, options_class, quiet, overrides=overrides)
    preset = options.preset_values()
    if preset or quiet != list(arguments):
        options = parse(method_name, options_class, arguments, preset, overrides)
    if options.resume:
        from rwkv_rlhf.training.setup.stored_options import find_stored_config, inherited_options

        if config := find_stored_config(options, method_name):
            given = given_names(options_class, arguments).union(overrides or (), also_given)
            inherited = inherited_options(config, options_class, given)
            resumed = parse(method_name, options_class, arguments, preset | inherited, overrides)
            if kept := _differences(resumed, {x: get_option(options, x) for x in inherited}):
                console.info(f"Kept from {config}: {kept}.")
            options = resumed
    if own := _differences(options, preset):
        console.info(f"In place of the preset's values: {own}.")
    return options


def _differences(options: RunOptions, others: Mapping[str, Any]) -> str:
    """Those of the options that do not have these values, for a message."""
    values = {name: get_option(options, name) for name in others}
    return join_first(
        [f"{x} {hide_in_options(value, x)}" for x, value in values.items() if value != others[x]],
        20,
        "; ",
    )


def run_method(method_name: str, options: RunOptions) -> "Run":
    """Trains. Only here are torch and Lightning imported."""
    from rwkv_rlhf.training.run import run_training

    return run_training(method_name, find_method(method_name).module_class, options)

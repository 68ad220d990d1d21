"""Parses a method's options and starts its run, for both the command line and `train()`."""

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
    """Returns the training method with this name, or raises UserError if there is none."""
    if name not in METHODS:
        known = ", ".join(METHODS)
        raise UserError(
            f"{name} is not a method.{did_you_mean(name, METHODS)} The methods are: {known}."
        )
    return METHODS[name]


def parse_run_options(
    method_name: str,
    arguments: Sequence[str],
    overrides: Mapping[str, Any] | None = None,
    also_given: Sequence[str] = (),
) -> RunOptions:
    """Parses command-line arguments into the options of a training run.

    When resuming, the stored run's options replace the defaults. `overrides` maps dotted option
    names to values. `also_given` names options that the caller will set itself, so they are not
    inherited from the stored run.
    """
    options_class = find_method(method_name).options_class
    # --print_config must show the preset's values, so it is left out of the first parse.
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
                console.info(f"Options kept from {config}: {kept}.")
            options = resumed
    if own := _differences(options, preset):
        console.info(f"In place of the preset's values: {own}.")
    return options


def _differences(options: RunOptions, others: Mapping[str, Any]) -> str:
    """Formats, for a message, the options whose values differ from those in `others`."""
    values = {name: get_option(options, name) for name in others}
    return join_first(
        [f"{x} {hide_in_options(value, x)}" for x, value in values.items() if value != others[x]],
        20,
        "; ",
    )


def run_method(method_name: str, options: RunOptions) -> "Run":
    """Runs a training method. Torch and Lightning are not imported until this is called."""
    from rwkv_rlhf.training.run import run_training

    return run_training(method_name, find_method(method_name).module_class, options)

"""Dispatches the subcommands. Each parses its options before it imports anything slow."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods import METHODS
from rwkv_rlhf.methods.launch import parse_run_options, run_method
from rwkv_rlhf.options import commands
from rwkv_rlhf.options.dotted import option_types
from rwkv_rlhf.options.online import PolicyGradientRunOptions
from rwkv_rlhf.options.parsing import flag_names, parse
from rwkv_rlhf.support import bundled
from rwkv_rlhf.support.allocator import keep_freed_memory

# The non-training commands, as (options class, name of both the module in `cli` and its function).
_OTHER_COMMANDS: dict[str, tuple[Any, str]] = {
    "score": (commands.ScoreOptions, "score"),
    "eval": (commands.EvalOptions, "evaluate"),
    "audit": (commands.AuditOptions, "audit"),
    "chat": (commands.ChatOptions, "chat"),
    "generate": (commands.GenerateOptions, "generate"),
    "serve": (commands.ServeOptions, "serve"),
    "label": (commands.LabelOptions, "label"),
    "compare": (commands.CompareOptions, "compare"),
    "export": (commands.ExportOptions, "export"),
    "plan": (commands.PlanOptions, "plan"),
    "data": (commands.DataCommandOptions, "data"),
    "cache": (commands.CacheOptions, "cache"),
    "doctor": (commands.DoctorOptions, "doctor"),
}
_POSITIONALS = {"data": "data.train", "compare": "runs"}


def command_options() -> dict[str, Any]:
    """Returns the dataclass of options for each command, keyed by the command's name."""
    methods = {name: method.options_class for name, method in METHODS.items()}
    return methods | {name: options_class for name, (options_class, _) in _OTHER_COMMANDS.items()}


def run_command(name: str, arguments: Sequence[str]) -> None:
    """Parses the arguments of the subcommand `name`, such as `sft` or `eval`, and runs it."""
    keep_freed_memory()
    if name in METHODS:
        _train(name, arguments)
        return
    module = _OTHER_COMMANDS[name][1]
    parsed = parse_command(name, arguments)
    getattr(import_module(f"rwkv_rlhf.cli.{module}"), module)(*parsed)


def parse_command(name: str, arguments: Sequence[str]) -> tuple[Any, ...]:
    """Returns the arguments of a command's function: its options, and those of any run it has."""
    options_class = command_options()[name]
    if name not in ("plan", "audit"):
        return (parse(name, options_class, _name_positionals(name, arguments)),)
    own, of_the_run = _split_arguments(options_class, arguments)
    options = parse(name, options_class, own)
    if name == "audit":
        return options, parse("rm", METHODS["rm"].options_class, of_the_run)
    if not of_the_run or of_the_run[0].startswith("-"):
        raise UserError(f"Name the method first: rwkv-rlhf plan {{{','.join(METHODS)}}} [options]")
    method_name, *of_the_run = of_the_run
    return method_name, options, parse_run_options(method_name, of_the_run)


def _train(method_name: str, arguments: Sequence[str]) -> None:
    demo, flags = _demo_config(method_name), flag_names(arguments)
    if bundled.resolve(demo).exists() and not flags & {"config", "data", "data.train", "help"}:
        # A resumed run names its data in its stored config, so it is not the demo.
        may_be_stored = "resume" in flags and "print_config" not in flags
        options = parse_run_options(method_name, arguments) if may_be_stored else None
        if options and options.data.train:
            run_method(method_name, options)
        else:
            console.info(
                f"No --config or --data.train, so this is the demo, on synthetic data: {demo}"
            )
            _run_demo(method_name, arguments)
    else:
        run_method(method_name, parse_run_options(method_name, arguments))


def _split_arguments(options_class: type, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separates the flags of `options_class`, with their values, from all other arguments."""
    takes_value = {
        f"--{name}": kind is not bool for name, kind in option_types(options_class).items()
    }
    own, others, remaining = list[str](), list[str](), list(arguments)
    while remaining:
        flag, has_value, _ = (argument := remaining.pop(0)).partition("=")
        if flag not in (*takes_value, "--help", "-h"):
            others.append(argument)
            continue
        own.append(argument)
        is_followed = remaining and (takes_value.get(flag) or remaining[0] in ("true", "false"))
        if is_followed and not has_value:
            own.append(remaining.pop(0))
    return own, others


def _demo_config(method_name: str) -> str:
    return f"{bundled.PREFIX}{method_name}_demo.yaml"


def _run_demo(method_name: str, arguments: Sequence[str]) -> None:
    """Runs a method's demo, after training any missing SFT or reward model that it needs."""
    if "model.base" in flag_names(arguments):  # only the demo's own tiny model is best on a CPU
        arguments = ["--trainer.accelerator=auto", *arguments]
    options = parse_run_options(method_name, ["--config", _demo_config(method_name), *arguments])
    reward_models = options.reward.model if isinstance(options, PolicyGradientRunOptions) else []
    needed = [options.model.base, *reward_models]
    for name in ("sft", "rm"):
        if (folder := f"runs/demo/{name}/final") in needed and not Path(folder).exists():
            console.info(f"\n{folder} is missing, so it is trained first.", "bold")
            _run_demo(name, ["--resume=auto"])
            console.info("")
    run_method(method_name, options)
    if "runs/demo/sft/final" in needed and console.is_rank_zero():
        import_module("rwkv_rlhf.cli.before_and_after").print_before_and_after(options)


def _name_positionals(command: str, arguments: Sequence[str]) -> list[str]:
    """Rewrites positional arguments as flags: for `data`, `FILE` becomes `--data.train=FILE`.

    The arguments of a command that takes no positionals are returned unchanged.
    """
    if not (option := _POSITIONALS.get(command)):
        return list(arguments)
    named, takes_value = [], False
    for argument in arguments:
        is_flag = argument.startswith("-")
        named.append(argument if is_flag or takes_value else f"--{option}={argument}")
        takes_value = is_flag and "=" not in argument and argument != "--json"
    return named

"""The entry point of `rwkv-rlhf`. Expected errors are shown as one message, with no traceback."""

import io
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.cli.commands import command_options, run_command
from rwkv_rlhf.cli.forced_exit import force_exit_if_stuck
from rwkv_rlhf.errors import Interrupted, TrainingError, UserError, did_you_mean, first_line
from rwkv_rlhf.redaction import hide_remembered

_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|ALLOC_FAILED")
_ADVICE = """Out of memory. These options reduce memory use:
  activations     --data.max_tokens, --model.activation_checkpointing
  weights         --adapter.kind lora, --model.quantization nf4, --optim.name adamw_8bit
  across devices  --trainer.strategy deepspeed_stage_2, _stage_3 or _stage_3_offload
`rwkv-rlhf plan` shows where a run's memory goes."""


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `rwkv-rlhf` command line on `argv`, which defaults to the process's arguments.

    The exit status is 2 for bad input, 1 for a failed run, and 128 + N after signal N.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may not encode every character
        sys.stdout.reconfigure(errors="backslashreplace")
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    commands = command_options()
    if name in ("-h", "--help"):
        summaries = {
            command: options.__doc__.splitlines()[0] for command, options in commands.items()
        }
        lines = [f"  {command:10}{summary}" for command, summary in summaries.items()]
        print("usage: rwkv-rlhf COMMAND [--help] [options]", "", *lines, sep="\n")
        return
    try:
        if name not in commands:
            known = ", ".join(commands)
            raise UserError(
                f"{name} is not a command.{did_you_mean(name, commands)} The commands are: {known}."
            )
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            run_command(name, arguments)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, TrainingError, OSError) as error:
        # All ranks raise a TrainingError together. Other errors may occur on this rank only.
        if console.is_rank_zero() or not isinstance(error, TrainingError):
            console.err.print(
                f"Error: {console.escape_controls(hide_remembered(str(error)))}",
                style="red",
                soft_wrap=True,
            )
        if isinstance(error, TrainingError):
            force_exit_if_stuck(1)
        sys.exit(2 if isinstance(error, UserError) else 1)
    except Exception as error:
        report = traceback.format_exc()
        is_runtime_error = isinstance(error, RuntimeError)
        if isinstance(error, MemoryError) or (
            is_runtime_error and _OUT_OF_MEMORY.search(str(error))
        ):
            report = f"Error: {_ADVICE}\n({first_line(error)})"
        elif hide_remembered(report) == report:  # a logger's error may repeat its key
            raise
        console.err.print(hide_remembered(report), style="red", soft_wrap=True)
        sys.exit(1)
    except KeyboardInterrupt as stop:
        status = 130
        if isinstance(stop, Interrupted):
            console.info(str(stop))
            status = 128 + stop.signal_number
        force_exit_if_stuck(status)
        sys.exit(status)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    console.info(f"Warning: {message}", "yellow")

"""The commands. Each parses its options before it imports anything heavy."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.cli.parsing import names, parse, with_files
from rwkv_rlhf.options.policy import DPORunOptions, GRPORunOptions, PPORunOptions, SFTRunOptions
from rwkv_rlhf.options.reward import RewardRunOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.options.tools import (
    ChatOptions,
    DataCommandOptions,
    DoctorOptions,
    EvalOptions,
    ExportOptions,
    ScoreOptions,
)


@dataclass(frozen=True)
class Command:
    options: Any  # the dataclass
    function: str  # as module:name

    @property
    def summary(self) -> str:
        return str(self.options.__doc__).partition("\n")[0]

    def run(self, arguments: list[str]) -> None:
        if self.options is DataCommandOptions:
            arguments = with_files(arguments)
        trains = issubclass(self.options, RunOptions)
        if not trains or names(arguments) & {"config", "data", "data.train", "help"}:
            self.call(self.parse(arguments))
            return
        console.info(
            "No --config or --data.train, so this is the demo, on synthetic data: "
            f"bundled:{self.options.command}_demo.yaml"
        )
        self.demo(arguments)

    def demo(self, arguments: list[str]) -> None:
        """Trains what the demo builds on, if that is missing."""
        options = self.parse(["--config", f"bundled:{self.options.command}_demo.yaml", *arguments])
        needed = [options.model.base, *(options.reward.model if hasattr(options, "reward") else ())]
        for name in ("sft", "rm"):
            if (folder := f"runs/demo/{name}/final") in needed and not Path(folder).exists():
                console.info(f"\n{folder} is missing, so it is trained first.", "bold")
                COMMANDS[name].demo(["--resume=auto", "--trainer.devices=1"])
                console.info("")
        self.call(options)
        if "runs/demo/sft/final" in needed and console.is_rank_zero():
            import_module("rwkv_rlhf.cli.before_and_after").show(options)

    def parse(self, arguments: list[str]) -> Any:
        return parse(self.options.command, self.options, arguments)

    def call(self, options: Any) -> object:
        module, _, name = self.function.partition(":")
        return getattr(import_module(f"rwkv_rlhf.{module}"), name)(options)


COMMANDS = {
    each.options.command: each
    for each in (
        Command(SFTRunOptions, "run.sft:train"),
        Command(RewardRunOptions, "run.reward:train"),
        Command(PPORunOptions, "run.ppo:train"),
        Command(DPORunOptions, "run.dpo:train"),
        Command(GRPORunOptions, "run.grpo:train"),
        Command(ScoreOptions, "cli.score:score"),
        Command(EvalOptions, "cli.evaluate:evaluate"),
        Command(ChatOptions, "cli.chat:chat"),
        Command(ExportOptions, "cli.export:export"),
        Command(DataCommandOptions, "cli.data:data"),
        Command(DoctorOptions, "cli.doctor:doctor"),
    )
}

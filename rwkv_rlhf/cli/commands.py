"""The commands. Each parses its options before it imports anything heavy."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from rwkv_rlhf import console, options
from rwkv_rlhf.cli.parsing import names, parse


@dataclass(frozen=True)
class Command:
    options: Any  # the dataclass
    function: str  # as module:name

    @property
    def summary(self) -> str:
        return str(self.options.__doc__).partition("\n")[0]

    def run(self, arguments: list[str]) -> None:
        trains = issubclass(self.options, options.RunOptions)
        if trains and not names(arguments) & {"config", "data", "data.train", "help"}:
            demo = f"bundled:{self.options.command}_demo.yaml"
            console.say(
                f"No --config or --data.train, so this is the demo, on synthetic data: {demo}"
            )
            arguments = ["--config", demo, *arguments]
        parsed = parse(self.options.command, self.options, arguments)
        module, _, name = self.function.partition(":")
        getattr(import_module(f"rwkv_rlhf.{module}"), name)(parsed)


COMMANDS = {
    each.options.command: each
    for each in (
        Command(options.RewardRunOptions, "run.reward:train"),
        Command(options.ScoreOptions, "cli.score:score"),
    )
}

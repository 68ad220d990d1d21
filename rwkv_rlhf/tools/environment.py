"""Runs a user's environment: a class with `reset` and `step`, or with methods that are tools."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rwkv_rlhf.errors import RewardError, UserError, describe_exception
from rwkv_rlhf.support import event_loop
from rwkv_rlhf.support.event_loop import CallThread
from rwkv_rlhf.support.imports import import_function, wanted_arguments
from rwkv_rlhf.tools.function_tool import Tool

_OWN_METHODS = ("reset", "step", "get_reward", "close")


class Instance(NamedTuple):
    """One episode's instance of the environment class, and the thread on which its methods run.

    All its methods use that one thread, as objects such as database connections require.
    """

    value: Any
    thread: CallThread


class StepResult(NamedTuple):
    """The observation, reward and done flag that an environment returns for one model turn."""

    observation: object
    reward: float | None
    done: bool


class Environment:
    """Creates and calls instances of a user's environment class, one instance per episode.

    A failure or timeout in `reset`, `step`, `get_reward` or `close` is not the model's fault, and
    so raises RewardError.
    """

    def __init__(self, spec: str, timeout: float) -> None:
        self.name, self._timeout, self._class = spec, timeout, import_function(spec)
        if not inspect.isclass(self._class):
            raise UserError(f"tools.environment must name a class, and {spec} is not one.")
        wanted_arguments(self._class, [], f"The environment {spec}")
        methods = dict(inspect.getmembers(self._class, inspect.isroutine))
        self.has_reset, self.has_step, self._has_get_reward, self._has_close = map(
            methods.__contains__, _OWN_METHODS
        )
        self.gives_reward = self.has_step or self._has_get_reward
        self.tools = [
            Tool(method, inspect.isfunction(inspect.getattr_static(self._class, name)))
            for name, method in methods.items()
            if not name.startswith("_") and name not in _OWN_METHODS
        ]
        if not (self.tools or self.has_reset or self.gives_reward):
            raise UserError(f"The environment {spec} has no reset, no step and no other method.")

    def check_columns(self, columns: Sequence[str]) -> None:
        """Raises UserError if the class's `reset` requires a column that the data does not have."""
        self._reset_arguments(columns)

    async def reset(
        self, row: Mapping[str, Any], thread: CallThread | None
    ) -> tuple[Instance, str]:
        """Creates an instance for a new episode, and calls its `reset` with the row's columns.

        Returns the instance, and any text from `reset` to add to the user's last message.
        """
        thread, text = thread or CallThread(), None
        instance = Instance(await self._call("__init__", self._class, thread), thread)
        if self.has_reset:
            arguments = {name: row.get(name) for name in self._reset_arguments(list(row))}
            text = await self._call("reset", partial(instance.value.reset, **arguments), thread)
        if isinstance(text, tuple) and len(text) == 2:  # Gymnasium's, with `info`
            text = text[0]
        if not isinstance(text, str | None):
            raise RewardError(f"{self.name}.reset must return text or None, not {text!r:.80}.")
        return instance, text or ""

    async def step(self, instance: Instance, action: str) -> StepResult:
        """Passes `action`, the text of the model's turn, to the instance's `step` method."""
        match result := await self._call(
            "step", partial(instance.value.step, action), instance.thread
        ):
            case (observation, reward, done):
                return StepResult(observation, self._as_reward(reward), bool(done))
            case (observation, reward, terminated, truncated, _):  # Gymnasium's
                return StepResult(observation, self._as_reward(reward), terminated or truncated)
        raise RewardError(
            f"{self.name}.step must return (observation, reward, done), not {result!r:.80}."
        )

    async def end(self, instance: Instance) -> float | None:
        """Ends an episode: calls the instance's `get_reward` and then `close`, where they exist.

        Returns the reward from `get_reward`, or None.
        """
        reward = None
        if self._has_get_reward:
            reward = await self._call("get_reward", instance.value.get_reward, instance.thread)
        if self._has_close:
            await self._call("close", instance.value.close, instance.thread)
        return self._as_reward(reward)

    def _reset_arguments(self, columns: Sequence[str]) -> list[str]:
        if not self.has_reset:
            return []
        reset = partial(self._class.reset, None)  # type: ignore[attr-defined]
        return wanted_arguments(reset, [*columns, "prompt", "seed"], f"{self.name}.reset")

    async def _call(self, name: str, method: Callable[[], Any], thread: CallThread) -> Any:
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await event_loop.call(method, thread)
        except Exception as error:
            late = f"took longer than tools.timeout, {self._timeout:g} seconds"
            cause = late if limit.expired() else f"raised {describe_exception(error)}"
            raise RewardError(f"{self.name}.{name} {cause}.") from error

    def _as_reward(self, value: Any) -> float | None:
        if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
            raise RewardError(f"The environment {self.name} gave the reward {value!r:.80}.")
        return None if value is None else float(value)

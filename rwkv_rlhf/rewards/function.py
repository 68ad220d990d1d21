"""A user's Python function, called as TRL calls one."""

import asyncio
import inspect
import multiprocessing
import threading
import traceback
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.imports import import_function, wanted_arguments
from rwkv_rlhf.rewards.source import Group, RewardSource
from rwkv_rlhf.rewards.timeout import TimeLimit, TimeLimitExceeded
from rwkv_rlhf.text.messages import messages_and_tools

_OWN = ("prompts", "completions", "completion_ids")


class FunctionReward(RewardSource):
    """It is given those of its arguments that it names, and all if it takes `**kwargs`."""

    def __init__(self, spec: str, columns: Sequence[str], timeout: float | None = None) -> None:
        self.time_limit = TimeLimit(timeout)
        self.name, self.function = spec, import_function(spec)
        offered = [*_OWN, *(column for column in columns if column != "prompt")]
        self.wanted = wanted_arguments(self.function, offered, f"The reward {spec}")

    def __call__(self, groups: Sequence[Group]) -> Any:
        rows = []
        for group in groups:
            prompt = _as_given(group.record)
            for reply in group.replies:
                text = reply.text
                said = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                own = zip(_OWN, (prompt, said, list(reply.token_ids)), strict=True)
                rows.append({**(group.record.columns or {}), **dict(own)})
        arguments = {name: [row.get(name) for row in rows] for name in self.wanted}
        earlier_workers = set(multiprocessing.active_children())
        try:
            with self.time_limit.enforced():
                result = self.function(**arguments)
                result = _run_coroutine(result) if inspect.iscoroutine(result) else result
                return list(result) if isinstance(result, Iterator) else result
        except BaseException as error:
            for worker in set(multiprocessing.active_children()) - earlier_workers:
                if not worker.daemon:  # this process would wait for it; a Pool ends its own
                    worker.kill()
                    worker.join()
            if not isinstance(error, TimeLimitExceeded):
                raise
            raise RewardError(
                f"The reward {self.name} took longer than reward.timeout, "
                f"{self.time_limit.seconds:g} seconds.{_describe_place(error, self.function)}"
            ) from None

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """A function chooses its own."""


def _describe_place(error: BaseException, function: object) -> str:
    """The last line of the function's own file that was running."""
    file = getattr(inspect.getmodule(function), "__file__", None)
    lines = [
        frame.lineno
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == file
    ]
    return f" It was at {file}, line {lines[-1]}." if lines else ""


def _as_given(record: Record) -> str | list[dict[str, Any]]:
    """A transcript was read as messages, but the function expects what the file holds."""
    given = (record.columns or {}).get("prompt")
    if isinstance(given, str) or isinstance(record.prompt, str):
        return given if isinstance(given, str) else str(record.prompt)
    return messages_and_tools(record.prompt)[0]


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's loop has this thread
        return _run_in_thread(coroutine)
    return asyncio.run(coroutine)


def _run_in_thread(coroutine: Coroutine[Any, Any, Any]) -> Any:
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(asyncio.run(coroutine))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a pool's would be waited for if it hangs
    return result.result()

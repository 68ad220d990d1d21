"""A user's Python function, called as TRL calls one."""

import asyncio
import inspect
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.imports import import_function, wanted_arguments
from rwkv_rlhf.rewards.source import Group, RewardSource
from rwkv_rlhf.text.messages import as_json

_OWN = ("prompts", "completions", "completion_ids")


class FunctionReward(RewardSource):
    """It is given those of its arguments that it names, and all if it takes `**kwargs`."""

    def __init__(self, spec: str, columns: Sequence[str]) -> None:
        self.name, self.function = spec, import_function(spec)
        offered = [*_OWN, *(column for column in columns if column != "prompt")]
        self.wanted = wanted_arguments(self.function, offered, f"The reward {spec}")

    def __call__(self, groups: Sequence[Group]) -> Any:
        rows = []
        for group in groups:
            prompt = _as_given(group.record)
            for text, reply in zip(group.texts, group.replies, strict=True):
                said = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                own = zip(_OWN, (prompt, said, list(reply.tokens)), strict=True)
                rows.append({**(group.record.columns or {}), **dict(own)})
        result = self.function(**{name: [row.get(name) for row in rows] for name in self.wanted})
        return _run_coroutine(result) if inspect.iscoroutine(result) else result

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """A function chooses its own."""


def _as_given(record: Record) -> str | list[dict[str, str]]:
    """A transcript was read as messages, but the function expects what the file holds."""
    given = (record.columns or {}).get("prompt")
    return given if isinstance(given, str) else as_json(record.prompt)


def _run_coroutine(coroutine: Coroutine[Any, Any, Any]) -> Any:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook's loop has this thread
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)

"""A user's Python function, called as TRL calls one."""

import asyncio
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import (
    UserError,
    describe_exception,
    describe_missing_path,
    did_you_mean,
    join_first,
)
from rwkv_rlhf.rewards.source import RewardSource
from rwkv_rlhf.tasks.rollout import Group
from rwkv_rlhf.text.messages import as_json

_OWN = ("prompts", "completions", "completion_ids")


class FunctionReward(RewardSource):
    """It is given those of its arguments that it names, and all if it takes `**kwargs`."""

    def __init__(self, spec: str, columns: Sequence[str]) -> None:
        self.name, self.function = spec, _load(spec)
        parameters = inspect.signature(self.function).parameters.values()
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters)
        named = {x.name: x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}
        offered = list(dict.fromkeys([*_OWN, *(each for each in columns if each != "prompt")]))
        self.wanted = [name for name in offered if takes_all or name in named]
        for name, parameter in named.items():
            if name not in offered and parameter.default is parameter.empty:
                raise UserError(
                    f"The reward {spec} needs {name}, and the data has no such column."
                    f"{did_you_mean(name, offered)} It can be given: {join_first(offered, 20)}."
                )

    def __call__(self, groups: Sequence[Group]) -> Any:
        rows = []
        for group in groups:
            prompt = _as_given(group.record)
            for text, reply in zip(group.texts, group.replies, strict=True):
                said = text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
                own = zip(_OWN, (prompt, said, list(reply.tokens)), strict=True)
                rows.append({**(group.record.columns or {}), **dict(own)})
        result = self.function(**{name: [row.get(name) for row in rows] for name in self.wanted})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """A function chooses its own."""


def _as_given(record: Record) -> str | list[dict[str, str]]:
    """A transcript was read as messages, but the function expects what the file holds."""
    given = (record.columns or {}).get("prompt")
    return given if isinstance(given, str) else as_json(record.prompt)


def _load(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not name:
        raise UserError(f"reward.function must look like file.py:name, and is {spec}.")
    if not path.is_file():
        raise UserError(describe_missing_path(path))
    found = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.append(str(path.parent.absolute()))  # it may import its neighbours, as a script does
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"Importing {path} raised {describe_exception(error)}.") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {name}.{did_you_mean(name, vars(module))}")
    return function

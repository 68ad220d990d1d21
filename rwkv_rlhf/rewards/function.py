"""Uses a Python function as a reward, calling it with the same keyword arguments as TRL does."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Episode, Reply, Request
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.rewards.source import CallContext, RewardSource
from rwkv_rlhf.support.imports import import_function, source_digest, wanted_arguments
from rwkv_rlhf.text.messages import as_messages, messages_and_tools

_FOR_EACH_REPLY = ("prompts", "completions", "completion_ids")
_FOR_THE_CALL = ("trainer_state", "log_metric", "log_extra")


class FunctionReward(RewardSource):
    """Scores replies with a user's TRL-style reward function.

    The function receives only the arguments that its signature names (`prompts`, `completions`,
    dataset columns and so on), or all of them if it takes `**kwargs`.
    """

    reads_reasoning = True

    def __init__(
        self, spec: str, columns: Sequence[str], options: RewardOptions, has_environment: bool
    ) -> None:
        self.name, self.function, self.timeout = spec, import_function(spec), options.timeout
        inner = getattr(self.function, "func", self.function)  # unwraps a functools.partial
        self.short_name = getattr(inner, "__name__", type(inner).__name__).strip("<>")
        self.overlaps_generation = options.overlap and inspect.iscoroutinefunction(self.function)
        offered = [*_FOR_EACH_REPLY, *(column for column in columns if column != "prompt")]
        offered += [*_FOR_THE_CALL, *(["environments"] if has_environment else [])]
        self.wanted = wanted_arguments(self.function, offered, f"The reward {spec}")

    def __call__(self, requests: Sequence[Request], context: CallContext) -> Any:
        rows = [_row(request.record, reply) for request in requests for reply in request.replies]
        arguments = {
            name: getattr(context, name) if name in _FOR_THE_CALL else [x.get(name) for x in rows]
            for name in self.wanted
        }
        result = self.function(**arguments)
        return list(result) if isinstance(result, Iterator) else result

    def digest(self) -> str:
        return source_digest(self.function)

    def describe_place(self, error: BaseException) -> str:
        file = getattr(inspect.getmodule(self.function), "__file__", None)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == file]
        return f" It was at {file}, line {lines[-1]}." if lines else ""


def _row(record: Record, reply: Reply) -> dict[str, Any]:
    row = {**(record.columns or {}), "completion_ids": list(reply.token_ids)}
    if isinstance(reply, Episode):
        if reply.environment is not None:
            row["environments"] = reply.environment
        prompt = messages_and_tools(as_messages(reply.prompt, "user"))[0]
        return row | {"prompts": prompt, "completions": reply.messages}
    given = _as_given(record)
    said = reply.text if isinstance(given, str) else [{"role": "assistant", "content": reply.text}]
    return row | {"prompts": given, "completions": said}


def _as_given(record: Record) -> str | list[dict[str, Any]]:
    """Returns the prompt in the form that the data file has: a string or a list of messages.

    A transcript string was parsed into messages on loading, but a reward function expects the
    original string.
    """
    given = (record.columns or {}).get("prompt")
    if isinstance(given, str) or isinstance(record.prompt, str):
        return given if isinstance(given, str) else str(record.prompt)
    return messages_and_tools(record.prompt)[0]

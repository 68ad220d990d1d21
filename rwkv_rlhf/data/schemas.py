"""What a row means."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rwkv_rlhf.errors import UserError, some
from rwkv_rlhf.text import Message, Text, as_text

_ALIASES = {
    "prompt": ("prompt", "question", "query", "input"),
    "chosen": ("chosen", "preferred"),
    "rejected": ("rejected", "alternate", "reject"),
    "response": ("response", "completion", "output", "answer"),
    "messages": ("messages", "conversations", "text"),
}


class Record(NamedTuple):
    prompt: Text
    responses: tuple[Text, ...]  # best first
    margin: float = 0.0
    document: bool = False  # text that no one says, and so is never shown as a chat
    columns: Mapping[str, Any] = MappingProxyType({})  # as in the file, for a reward function


def comparison(row: Mapping[str, Any]) -> Record:
    values = _tidy(row)
    prompt = _text(values, "prompt", required=False)
    responses = (_text(values, "chosen"), _text(values, "rejected"))
    if not all(isinstance(each, str) for each in responses):
        prompt, responses = _part_conversations(prompt, responses)
    return Record(prompt, responses, _number(values, "margin"))


def scorable(row: Mapping[str, Any]) -> Record:
    """A comparison, or a prompt with one response."""
    return comparison(row) if _has(_tidy(row), "chosen") else demonstration(row)


def demonstration(row: Mapping[str, Any]) -> Record:
    """A conversation, a document, or a prompt and its completion."""
    values = _tidy(row)
    if _has(values, "messages"):
        whole = _text(values, "messages")
        record = Record("", (whole,), document=True) if isinstance(whole, str) else _replies(whole)
    else:
        record = Record(_prompt(values), (_text(values, "response"),))
    (response,) = record.responses
    turns = (Message("assistant", response),) if isinstance(response, str) else response
    if not any(turn.role == "assistant" and turn.content.strip() for turn in turns):
        raise UserError("the reply is empty, so there is nothing to learn")
    return record


def question(row: Mapping[str, Any]) -> Record:
    """A prompt, from a row of any schema."""
    values = _tidy(row)
    if _has(values, "chosen"):
        prompt = comparison(row).prompt
    elif _has(values, "messages") and not _has(values, "prompt"):
        prompt = _text(values, "messages")
        while not isinstance(prompt, str) and prompt and prompt[-1].role == "assistant":
            prompt = prompt[:-1]
    else:
        prompt = _prompt(values, required=True)
    if not prompt:
        raise UserError("the prompt is empty")
    return Record(prompt, (), columns=row)


def _tidy(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"_".join(name.lower().split()): value for name, value in row.items()}


def _has(values: Mapping[str, Any], role: str) -> bool:
    return any(name in values for name in _ALIASES[role])


def _prompt(values: Mapping[str, Any], required: bool = False) -> Text:
    if "instruction" not in values:
        return _text(values, "prompt", required)
    asked = "\n".join(str(values[name]) for name in ("instruction", "input") if values.get(name))
    system = [{"role": "system", "content": values["system"]}] if values.get("system") else []
    return as_text([*system, {"role": "user", "content": asked}])


def _replies(turns: tuple[Message, ...]) -> Record:
    """All from the assistant's first turn to its last."""
    own = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if not own:
        raise UserError("no turn is the assistant's, so there is nothing to learn")
    return Record(turns[: own[0]], (turns[own[0] : own[-1] + 1],))


def _text(values: Mapping[str, Any], role: str, required: bool = True) -> Text:
    name = next((name for name in _ALIASES[role] if name in values), None)
    if name is None and required:
        raise UserError(
            f"no column is named {' or '.join(_ALIASES[role])}; "
            f"the columns are {some([f'{name!r:.30}' for name in values])}"
        )
    if name is None or values[name] in (None, []):
        if required:
            raise UserError(f"{name} is empty")
        return ""
    try:
        return as_text(values[name])
    except UserError as error:
        raise UserError(f"in {name}, {error}") from None


def _number(values: Mapping[str, Any], name: str) -> float:
    try:
        number = float(values.get(name) or 0)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{name} must be a number, and is {values[name]!r:.40}")
    return number


def _part_conversations(prompt: Text, sides: tuple[Text, ...]) -> tuple[Text, tuple[Any, ...]]:
    """Sides may be whole conversations. The prompt is what they share before a reply."""
    turns = [(Message("assistant", x),) if isinstance(x, str) else x for x in sides]
    if all(side[0].role == "assistant" for side in turns):
        return prompt, tuple(turns)
    for shared in reversed(range(1, min(map(len, turns)))):
        opening = turns[0][:shared]
        if all(side[:shared] == opening and side[shared].role == "assistant" for side in turns):
            return opening, tuple(side[shared:] for side in turns)
    raise UserError("the responses are conversations that do not share a prompt before a reply")

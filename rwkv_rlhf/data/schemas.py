"""What a row means."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from rwkv_rlhf.errors import UserError, some
from rwkv_rlhf.text import Message, Text, as_text

_ALIASES = {
    "prompt": ("prompt", "input"),
    "chosen": ("chosen", "preferred"),
    "rejected": ("rejected", "alternate", "reject"),
    "response": ("response", "completion"),
}


class Record(NamedTuple):
    prompt: Text
    responses: tuple[Text, ...]  # best first
    margin: float = 0.0


def comparison(values: Mapping[str, Any]) -> Record:
    prompt = _text(values, "prompt", required=False)
    responses = (_text(values, "chosen"), _text(values, "rejected"))
    if not all(isinstance(each, str) for each in responses):
        prompt, responses = _part_conversations(prompt, responses)
    return Record(prompt, responses, _number(values, "margin"))


def scorable(values: Mapping[str, Any]) -> Record:
    """A comparison, or a prompt with one response."""
    if any(name in values for name in _ALIASES["chosen"]):
        return comparison(values)
    return Record(_text(values, "prompt", required=False), (_text(values, "response"),))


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

"""Finds the tool calls in what a model wrote."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.messages import Message, ToolCall
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning, without_partial_marker
from rwkv_rlhf.text.tool_json import read_tool_calls

_PYTHON_TAG = "<|python_tag|>"
# A JSON string is skipped whole, since an argument may contain the call's closing marker.
_BODY = r'(?>"(?>(?:[^"\\\n]|\\.)*)"|.)*?'
# G1's fenced block, the tags of Hermes and Qwen, and Llama's bare object. The end may be missing.
_CALL = re.compile(
    rf"```json\b(?P<fenced>{_BODY})(?:(?<=[\n}}\]]) *```(?=\s|\Z)|\Z)"
    rf"|<tool_call>(?P<tagged>{_BODY})(?:</tool_call>|\Z)"
    rf'|\A\s*(?:{re.escape(_PYTHON_TAG)})?(?P<bare>\{{\s*"name".*)',
    re.DOTALL,
)


class ParsedTurn(NamedTuple):
    """A generated assistant turn, parsed into a message and its tool calls."""

    message: Message
    calls: list[ToolCall | str]  # in order; a string is the error for a malformed call


def parse_turn(text: str, tool_names: Collection[str]) -> ParsedTurn:
    """Parses a generated turn into its reasoning, its answer and its tool calls.

    Calls inside the reasoning are ignored, and JSON that is clearly not a call stays in the answer.
    If any call is malformed, the message keeps the whole text and has no calls.
    """
    reasoning, answer = ("", text) if _closes_in_an_argument(text) else split_reasoning(text)
    message, calls = parse_answer(answer, tool_names)
    if not message.tool_calls:
        return ParsedTurn(Message("assistant", text), calls)
    return ParsedTurn(message._replace(reasoning_content=reasoning), calls)


def parse_answer(
    answer: str, tool_names: Collection[str], max_calls: int | None = None
) -> ParsedTurn:
    """Parses what follows a turn's reasoning, as `parse_turn` does.

    With `max_calls`, the turn ends at that many calls, and whatever follows them is dropped.
    """
    calls: list[ToolCall | str] = []
    texts, start = list[str](), 0
    for block in _CALL.finditer(answer) if tool_names else ():
        if found := _calls_in(block, tool_names):
            texts.append(answer[start : block.start()])
            calls, start = calls + found, block.end()
        if max_calls and len(calls) >= max_calls:
            calls, start = calls[:max_calls], len(answer)
            break
    valid = tuple(call for call in calls if isinstance(call, ToolCall))
    if not valid or len(valid) < len(calls):
        return ParsedTurn(Message("assistant", answer), calls)
    rest = "".join([*texts, answer[start:]]).strip()
    return ParsedTurn(Message("assistant", rest, "", valid), calls)


def text_before_calls(answer: str, tool_names: Collection[str]) -> str:
    """Returns the start of an unfinished answer that stays text, whatever is generated next."""
    if not tool_names:
        return answer
    squeezed = "".join(answer.split())
    if _PYTHON_TAG.startswith(squeezed) or '{"name"'.startswith(squeezed.removeprefix(_PYTHON_TAG)):
        return ""
    for block in _CALL.finditer(answer):
        # Until its last line has ended, what seems to close a block may lie within a string.
        if "\n" not in answer[block.end() :] or _calls_in(block, tool_names):
            return answer[: block.start()].rstrip()
    return without_partial_marker(answer, "```json", "<tool_call>").rstrip()


def _calls_in(block: re.Match[str], tool_names: Collection[str]) -> list[ToolCall | str]:
    """Returns a block's calls, or the error if it is malformed. Other JSON gives an empty list."""
    source = block[block.lastgroup or 0]
    try:
        is_bare = block.lastgroup == "bare"  # text may follow a bare object
        value = json.JSONDecoder().raw_decode(source)[0] if is_bare else json.loads(source)
        if block.lastgroup != "tagged" and not _is_a_call(value, tool_names):
            return []
        return [*read_tool_calls(value)] or ["A tool call needs a name"]
    except UserError as error:
        return [str(error)]
    except (ValueError, RecursionError) as error:
        if block.lastgroup == "fenced" and not re.search("name|arguments", source):
            return []
        return [f"A tool call must be JSON: {error}"]


def _closes_in_an_argument(text: str) -> bool:
    """Tells whether a reply opens no reasoning, and its first `</think>` lies inside a call."""
    if CLOSE not in text or text.lstrip().startswith(OPEN):
        return False
    at = text.index(CLOSE)
    return any(block.start() < at < block.end() for block in _CALL.finditer(text))


def _is_a_call(value: object, tool_names: Collection[str]) -> bool:
    if isinstance(value, list):
        return bool(value) and all(_is_a_call(item, tool_names) for item in value)
    if not isinstance(value, dict):
        return False
    return str(value.get("name")) in tool_names or "arguments" in value

"""Finds the tool calls in what a model wrote."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.messages import Message, ToolCall
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning
from rwkv_rlhf.text.tool_json import read_tool_calls

# A JSON string is skipped whole, since an argument may contain the call's closing marker.
_BODY = r'(?>"(?>(?:[^"\\\n]|\\.)*)"|.)*?'
# G1's fenced block, the tags of Hermes and Qwen, and Llama's bare object. The end may be missing.
_CALL = re.compile(
    rf"```json\b(?P<fenced>{_BODY})(?:(?<=[\n}}\]]) *```(?=\s|\Z)|\Z)"
    rf"|<tool_call>(?P<tagged>{_BODY})(?:</tool_call>|\Z)"
    r'|\A\s*(?:<\|python_tag\|>)?(?P<bare>\{\s*"name".*)',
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
    calls: list[ToolCall | str] = []

    def take(block: re.Match[str]) -> str:
        source = block[block.lastgroup or 0]
        try:
            is_bare = block.lastgroup == "bare"  # text may follow a bare object
            value = json.JSONDecoder().raw_decode(source)[0] if is_bare else json.loads(source)
            if block.lastgroup != "tagged" and not _is_a_call(value, tool_names):
                return block[0]
            calls.extend(read_tool_calls(value) or ["A tool call needs a name"])
        except UserError as error:
            calls.append(str(error))
        except (ValueError, RecursionError) as error:
            if block.lastgroup == "fenced" and not re.search("name|arguments", source):
                return block[0]
            calls.append(f"A tool call must be JSON: {error}")
        return ""

    rest = _CALL.sub(take, answer).strip() if tool_names else answer
    sound = tuple(call for call in calls if isinstance(call, ToolCall))
    if not sound or len(sound) < len(calls):
        return ParsedTurn(Message("assistant", text), calls)
    return ParsedTurn(Message("assistant", rest, reasoning, sound), calls)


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

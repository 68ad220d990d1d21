"""Reads tool definitions and calls, in OpenAI's layout and in ShareGPT's."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text.messages import ToolCall


def read_tools(definitions: object) -> str:
    """Returns tool definitions as a JSON list in OpenAI's format, or "" if there are none."""
    functions = [_without_nulls(function) for function, _ in _functions(definitions, "a tool")]
    tools = [{"type": "function", "function": function} for function in functions]
    return _dumps(tools) if tools else ""


def read_tool_calls(calls: object) -> tuple[ToolCall, ...]:
    """Reads one tool call or a list of tool calls, given as objects or as JSON text."""
    found = []
    for function, call_id in _functions(calls, "a tool call"):
        given = function.get("arguments", function.get("parameters"))
        arguments = _parsed(given, "the arguments of a tool call") or {}
        if not isinstance(arguments, Mapping):
            raise UserError(f"the arguments of a tool call need names, and are {given!r:.40}")
        found.append(ToolCall(function["name"], _dumps(arguments), call_id))
    return tuple(found)


def _functions(value: object, what: str) -> list[tuple[Mapping[str, Any], str]]:
    """Returns the function object and the id of each tool definition or call in `value`."""
    value, found = _parsed(value, what) or [], []
    for given in value if isinstance(value, list | tuple) else [value]:
        item = _parsed(given, what)
        function = (item.get("function") or item) if isinstance(item, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise UserError(f"{what} needs a name, and this is {given!r:.40}")
        _dumps(function["name"])
        found.append((function, str(item.get("id") or "")))
    return found


def _parsed(value: object, what: str) -> Any:
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):  # some data sets hold Python's `repr` of a call
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(value.strip() or "null")
    raise UserError(f"{what} must be JSON, and this is {value!r:.40}")


def _dumps(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str).encode().decode()
    except UnicodeEncodeError:
        raise UserError("a tool or its call holds half a character (a lone surrogate)") from None
    except TypeError:
        raise UserError("a tool or its call has a key that JSON cannot hold") from None


def _without_nulls(value: Any) -> Any:
    """Removes the null values that Parquet adds to give all tool definitions the same keys."""
    if not isinstance(value, Mapping):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}

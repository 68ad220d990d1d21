"""Runs the model's tool calls, and formats their results for the model."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, describe_exception, did_you_mean
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.support import event_loop
from rwkv_rlhf.support.imports import import_function
from rwkv_rlhf.text import ChatFormat, Message, Tokenizer
from rwkv_rlhf.text.messages import ToolCall
from rwkv_rlhf.text.tool_calls import parse_turn
from rwkv_rlhf.text.tool_json import read_tools
from rwkv_rlhf.tools.environment import Environment, Instance
from rwkv_rlhf.tools.function_tool import Tool

_CUT = " [cut]"


class Toolset:
    """The tools that a model may call: the user's functions, and the environment's methods."""

    def __init__(self, options: ToolOptions, columns: Sequence[str] | None = None) -> None:
        """Imports the tools. Given the data's `columns`, it checks that `reset` needs no others."""
        self.options = options
        self.environment = (
            Environment(options.environment, options.timeout) if options.environment else None
        )
        if self.environment and columns is not None:
            self.environment.check_columns(columns)
        tools = [Tool(import_function(spec)) for spec in options.functions]
        tools += self.environment.tools if self.environment else []
        if repeated := [name for name, n in Counter(tool.name for tool in tools).items() if n > 1]:
            raise UserError(f"Two tools are named {repeated[0]}. Rename one.")
        self.tools = {tool.name: tool for tool in tools}
        self.semaphore = asyncio.Semaphore(options.concurrency)
        self.only_thread = event_loop.CallThread() if options.concurrency == 1 else None
        self._have_raised: set[str] = set()

    @property
    def gives_reward(self) -> bool:
        """Returns whether there is an environment that gives rewards."""
        return bool(self.environment and self.environment.gives_reward)

    def add_to(self, chat_format: ChatFormat) -> ChatFormat:
        """Returns a copy of `chat_format` that shows the model these tools' definitions.

        Raises UserError if the chat template writes tool calls in a form that cannot be parsed.
        """
        definitions = read_tools([tool.definition for tool in self.tools.values()])
        chat_format = replace(chat_format.as_chat(), tools=definitions or chat_format.tools)
        if self.tools:
            _check_calls_can_be_read(chat_format, next(iter(self.tools)))
        return chat_format

    async def run_call(
        self, call: ToolCall | str, instance: Instance | None
    ) -> tuple[object, bool]:
        """Runs one tool call, and returns its result and whether that result is an error.

        If the model's call could not be parsed, `call` is the error message, as a string.
        """
        if isinstance(call, str):
            return {"error": call}, True
        if not (tool := self.tools.get(call.name)):
            return {"error": f"No tool {call.name}.{did_you_mean(call.name, self.tools)}"}, True
        try:
            arguments = tool.parse_arguments(call.arguments)
        except ValueError as error:
            return {"error": str(error)}, True
        owner = instance if tool.is_method else None
        function = partial(tool.function, *(owner[:1] if owner else ()), **arguments)
        try:
            async with asyncio.timeout(self.options.timeout) as limit:
                result = await event_loop.call(
                    function, owner.thread if owner else self.only_thread
                )
            return _as_text(result), False
        except Exception as error:
            late = f"took longer than {self.options.timeout:g} seconds"
            self._warn_once(
                tool.name, late if limit.expired() else f"raised {describe_exception(error)}"
            )
            return {"error": f"It {late}" if limit.expired() else str(error) or repr(error)}, True

    def format_result(self, result: object, tokenizer: Tokenizer) -> str:
        """Converts a tool's result to text of at most `tools.max_result_tokens` tokens.

        Control tokens are broken up, so that the result cannot end its turn or begin another.
        """
        limit = self.options.max_result_tokens
        whole = _as_text(result)
        text = whole[: 64 * limit].encode(errors="replace").decode()
        is_cut = len(text) < len(whole)
        text = text.replace("\0", "?")  # NUL is the byte tokenizer's end token
        for token in tokenizer.control_tokens:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        if len(tokens := tokenizer.encode(text)) <= limit and not is_cut:
            return text
        kept = tokens[: limit - len(tokenizer.encode(_CUT))]
        return tokenizer.decode(kept).rstrip("\ufffd") + _CUT

    def _warn_once(self, name: str, cause: str) -> None:
        """Warns about a tool's first failure, which may be a bug that only the model would see."""
        if name not in self._have_raised:
            self._have_raised.add(name)
            console.info(
                f"The tool {name} {cause}. This and later errors go to the model.", "yellow"
            )


def load_toolset(options: ToolOptions, columns: Sequence[str] | None = None) -> Toolset | None:
    """Builds the Toolset for these options, or returns None if they name no tool or environment."""
    return Toolset(options, columns) if options.enabled else None


def _as_text(result: object) -> str:
    if isinstance(result, dict | list):
        with suppress(TypeError, ValueError):  # keys that JSON cannot hold
            return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _check_calls_can_be_read(chat_format: ChatFormat, name: str) -> None:
    call = ToolCall(name, '{"a": 1}')
    prompt = chat_format.encode_prompt("Hello?", with_roles=True)
    turn = (Message("assistant", "", tool_calls=(call,)),)
    pieces = chat_format.encode_response("Hello?", prompt, turn, True, for_reward=False)[-1]
    tokens = [token for piece in pieces if piece.loss_mask for token in piece.tokens]
    text = chat_format.tokenizer.decode([x for x in tokens if x not in chat_format.stop_tokens])
    chat_format.renderer.encode_continuation(tokens, (Message("tool", "1", name=name),), None)
    for stop in chat_format.stop_strings:
        text = text.removesuffix(stop)
    if parse_turn(text, [name]).calls != [call]:
        raise UserError(
            f"The chat template writes a tool call as {text!r:.200}, and only JSON is read: in a "
            "```json block, in <tool_call> tags, or alone. Give another with --data.chat_template."
        )

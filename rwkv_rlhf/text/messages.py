"""Defines `Message` and `Text`, which is a string or a tuple of messages, and their JSON forms."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text.reasoning import with_reasoning


class ToolCall(NamedTuple):
    """An assistant's call of a function."""

    name: str
    arguments: str  # a JSON object
    id: str = ""

    def as_json(self) -> dict[str, Any]:
        """Returns the call in OpenAI's format, with the arguments parsed for a chat template."""
        function = {"name": self.name, "arguments": json.loads(self.arguments)}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user, assistant or tool
    content: str
    reasoning_content: str = ""  # reasoning from a separate field, not from <think> tags
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # with `name`, says which call a tool message answers
    name: str = ""
    tools: str = ""  # a JSON list of tool definitions, on the first system message
    loss: bool = True  # false for an assistant's turn that is only context
    prefix: bool = False  # true for a prefill: a prompt's last message, which the reply continues
    images: tuple[Image, ...] = ()  # one for each <image> in the content

    @property
    def is_trained(self) -> bool:
        """Whether this message carries loss when it is part of a response."""
        return self.role == "assistant" and self.loss

    def as_json(self) -> dict[str, Any]:
        """Returns the message as a dict, leaving out fields that have their default value."""
        fields = self._asdict() | {
            "tool_calls": [call.as_json() for call in self.tool_calls] or (),
            "tools": self.tools and json.loads(self.tools),
            "images": [image.source for image in self.images] or (),
        }
        defaults = self._field_defaults
        return {name: value for name, value in fields.items() if value != defaults.get(name)}

    def assistant_text(self) -> str:
        """Returns the reasoning, content and tool calls as one string, in RWKV G1's format."""
        if not (self.reasoning_content or self.tool_calls):
            return self.content
        calls = (
            compact_json({"name": call.name, "arguments": json.loads(call.arguments)})
            for call in self.tool_calls
        )
        parts = [self.content.strip(), *(f"```json\n{call}\n```" for call in calls)]
        return with_reasoning(self.reasoning_content, "\n".join(filter(None, parts)))


Turns = tuple[Message, ...]
Text = str | Turns


def compact_json(value: object) -> str:
    """Returns the value as JSON, without optional spaces or escapes for non-ASCII characters."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_messages(text: Text, role: str) -> Turns:
    """Returns the text as messages. A string becomes one message with the given role."""
    return (Message(role, text),) if isinstance(text, str) else text


def map_texts(turn: Message, change: Callable[[str], str]) -> Message:
    """Returns the message with `change` applied to each text that a chat template may show."""
    return turn._replace(
        content=change(turn.content),
        reasoning_content=change(turn.reasoning_content),
        tool_calls=tuple(ToolCall(*map(change, call)) for call in turn.tool_calls),
        tool_call_id=change(turn.tool_call_id),
        name=change(turn.name),
        tools=change(turn.tools),
    )


def as_json(text: Text) -> str | list[dict[str, Any]]:
    """Returns a string unchanged, and messages as dicts that `as_text` can read back."""
    return text if isinstance(text, str) else [message.as_json() for message in text]


def messages_and_tools(turns: Turns) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """Returns the turns as the `messages` and `tools` arguments of `apply_chat_template`."""
    messages = [turn.as_json() for turn in turns]
    tools = messages[0].pop("tools", None) if messages else None
    return messages[1:] if tools and not messages[0]["content"] else messages, tools


def content(text: Text) -> str:
    """Returns the text as one string without roles. Messages are joined by blank lines."""
    return text if isinstance(text, str) else "\n\n".join(turn.assistant_text() for turn in text)


def split_prefill(turns: Turns) -> tuple[Turns, str]:
    """Splits a prompt into its finished turns and its prefill, the given start of the reply."""
    if turns and (turns[-1].prefix or turns[-1] == Message("assistant", "")):
        return turns[:-1], turns[-1].assistant_text()
    return turns, ""


def without_prefill(prompt: Text) -> Text:
    """Returns the prompt without its prefill, for use with a reply that includes the prefill."""
    return prompt if isinstance(prompt, str) else split_prefill(prompt)[0]

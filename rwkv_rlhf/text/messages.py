"""Text with or without roles, and its JSON form."""

import json
from typing import Any, NamedTuple

from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text.reasoning import with_reasoning


class ToolCall(NamedTuple):
    """An assistant's call of a function."""

    name: str
    arguments: str  # a JSON object
    id: str = ""

    def as_json(self) -> dict[str, Any]:
        """In OpenAI's layout, with the arguments parsed as chat templates expect them."""
        function = {"name": self.name, "arguments": json.loads(self.arguments)}
        return ({"id": self.id} if self.id else {}) | {"type": "function", "function": function}


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user, assistant or tool
    content: str
    reasoning_content: str = ""  # if it came in a field of its own, and not in tags
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # these two say which call a tool's message answers
    name: str = ""
    tools: str = ""  # a JSON list of their definitions, on the opening system message
    loss: bool = True  # false for an assistant's turn that is only context
    prefix: bool = False  # a prompt's last message, which the reply continues
    images: tuple[Image, ...] = ()  # one for each <image> in the content

    @property
    def is_trained(self) -> bool:
        """Whether it would carry loss in a response."""
        return self.role == "assistant" and self.loss

    def as_json(self) -> dict[str, Any]:
        """With no field that is at its default."""
        fields = self._asdict() | {
            "tool_calls": [call.as_json() for call in self.tool_calls] or (),
            "tools": self.tools and json.loads(self.tools),
            "images": [image.source for image in self.images] or (),
        }
        defaults = self._field_defaults
        return {name: value for name, value in fields.items() if value != defaults.get(name)}

    def assistant_text(self) -> str:
        """Reasoning, content and tool calls, as RWKV's G1 models write them."""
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
    """With no spaces, and no escapes for letters."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def as_messages(text: Text, role: str) -> Turns:
    """Plain text becomes one turn in that role."""
    return (Message(role, text),) if isinstance(text, str) else text


def as_json(text: Text) -> str | list[dict[str, Any]]:
    """Messages become dicts, which `as_text` reads back."""
    return text if isinstance(text, str) else [message.as_json() for message in text]


def messages_and_tools(turns: Turns) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """The two arguments of `apply_chat_template`."""
    messages = [turn.as_json() for turn in turns]
    tools = messages[0].pop("tools", None) if messages else None
    return messages[1:] if tools and not messages[0]["content"] else messages, tools


def content(text: Text) -> str:
    """The words alone."""
    return text if isinstance(text, str) else "\n\n".join(turn.assistant_text() for turn in text)


def split_prefill(turns: Turns) -> tuple[Turns, str]:
    """A prompt's finished turns, and the start of the reply that it holds."""
    if turns and (turns[-1].prefix or turns[-1] == Message("assistant", "")):
        return turns[:-1], turns[-1].assistant_text()
    return turns, ""


def without_prefill(prompt: Text) -> Text:
    """For a reader that is given the whole reply."""
    return prompt if isinstance(prompt, str) else split_prefill(prompt)[0]

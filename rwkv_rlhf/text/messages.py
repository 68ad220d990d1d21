"""Text with or without roles, read from the forms that users have."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rwkv_rlhf.errors import UserError


class Message(NamedTuple):
    """One turn of a conversation."""

    role: str  # system, user or assistant
    content: str


Text = str | tuple[Message, ...]

MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
}
_TURN = re.compile(r"(?:\A\s*|\n\n)(System|Human|User|Assistant):")


def as_text(value: object) -> Text:
    """Reads a string, a transcript with `Human:` or `User:` turns, a message or a list of them."""
    if isinstance(value, str):
        return _transcript(_checked(value)) or value
    if isinstance(value, Mapping | Message):
        return (_message(value),)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return tuple(map(_message, value))
    raise UserError(f"expected text or a list of messages, and found {value!r:.40}")


def is_message(value: object) -> bool:
    """Whether it is a dict with a role and content."""
    if not isinstance(value, Mapping) or not value.keys() & {"content", "value"}:
        return False
    return str(value.get("role", value.get("from"))).lower() in _ROLES


def as_messages(text: Text, role: str) -> tuple[Message, ...]:
    """Plain text becomes one turn in that role."""
    return (Message(role, text),) if isinstance(text, str) else text


def as_json(text: Text) -> str | list[dict[str, str]]:
    """Messages become dicts."""
    return text if isinstance(text, str) else [message._asdict() for message in text]


def content(text: Text) -> str:
    """The words alone."""
    return text if isinstance(text, str) else "\n\n".join(message.content for message in text)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"the text holds half a character, {text[error.start]!a}") from None
    return text


def _transcript(text: str) -> tuple[Message, ...]:
    before, *parts = _TURN.split(text.replace("\r\n", "\n"))
    if before or "Assistant" not in parts[2::2]:
        return ()
    turns = zip(parts[::2], parts[1::2], strict=True)
    return tuple(Message(_ROLES[role.lower()], words.strip()) for role, words in turns)


def _message(value: object) -> Message:
    if isinstance(value, Message):
        return value
    if not isinstance(value, Mapping):
        raise UserError(f"a message needs a role and a content, and this is {value!r:.40}")
    role, words = value.get("role", value.get("from")), value.get("content", value.get("value"))
    if str(role).lower() not in _ROLES:
        raise UserError(f"a message has the role {role!r:.40}; use system, user or assistant")
    if value.get("tool_calls") or value.get("function_call"):
        raise UserError("a message calls a tool, and only its text could be trained on")
    if kind := next(filter(value.get, MEDIA), None):
        raise UserError(f"a message has {kind}, and only text can be trained on")
    if isinstance(words, list):
        words = "".join(map(_part, words))
    if not isinstance(words, str):
        raise UserError(f"a message's content must be text, and is {words!r:.40}")
    return Message(_ROLES[str(role).lower()], _checked(words))


def _part(part: object) -> str:
    if isinstance(part, str):
        return part
    held = part if isinstance(part, Mapping) else {}
    words = next((held[key] for key in ("text", "value") if held.get(key) is not None), None)
    if held.get("type", "text") != "text" or not isinstance(words, str):
        kind = held.get("type", part)
        raise UserError(
            f"a message has a part of type {kind!r:.30}, and only text can be trained on"
        )
    return words

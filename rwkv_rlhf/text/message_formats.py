"""Reads chat messages in OpenAI's, ShareGPT's and other common formats."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.support.images import Image, as_image
from rwkv_rlhf.text.image_marks import MARK, with_images
from rwkv_rlhf.text.messages import Message, Text, ToolCall, Turns, as_messages
from rwkv_rlhf.text.reasoning import OPEN, split_reasoning
from rwkv_rlhf.text.tool_json import read_tool_calls, read_tools

OTHER_MEDIA = {"audio", "audios", "video", "videos"}
_IMAGE_PARTS = ("image", "image_url", "input_image")
_CALL = "function_call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
    **dict.fromkeys((_CALL, "tool_call"), _CALL),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_LOSS_KEYS = ("loss", "train", "training", "weight", "loss_weight", "loss_scale", "label")
_SPAN_KEYS = ("train_detail", "training_detail")


def as_text(value: object) -> Text:
    """Reads a string, a message or a list of messages. A string is never parsed into turns."""
    if isinstance(value, str):
        return _checked(value)
    if isinstance(value, Mapping | Message):
        return (_message(value),)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return _with_calls_joined(value)
    raise UserError(f"expected text or a list of messages, and found {value!r:.40}")


def with_tools(prompt: Text, definitions: object) -> Text:
    """Returns the prompt with tool definitions on its system message, which is added if needed."""
    if not (tools := read_tools(definitions)):
        return prompt
    turns = as_messages(prompt, "user") if prompt else ()
    if turns and turns[0].role == "system":
        return (turns[0]._replace(tools=tools), *turns[1:])
    return (Message("system", "", tools=tools), *turns)


def is_message(value: object) -> bool:
    """Tells whether the value is a dict with a known role, and with content or tool calls."""
    if not isinstance(value, Mapping) or not value.keys() & {"content", "value", "tool_calls"}:
        return False
    return role_of(value) is not None


def role_of(message: Mapping[str, Any]) -> str | None:
    """Returns the standard name of a message's role, such as user for human, or None if unknown."""
    return _ROLES.get(str(message.get("role", message.get("from"))).lower())


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise UserError(f"the text holds half a character (the lone surrogate {half!a})") from None
    return text


def _with_calls_joined(values: Sequence[object]) -> Turns:
    """Reads messages, merging ShareGPT's separate call messages into the assistant turn before."""
    turns: list[Message] = []
    for value in values:
        turn, last = _message(value), turns[-1] if turns else None
        is_call = turn.tool_calls and isinstance(value, Mapping) and role_of(value) == _CALL
        is_bare_call = is_call and not (turn.content or turn.reasoning_content)
        if is_bare_call and last and last.role == "assistant" and last.loss == turn.loss:
            turns[-1] = last._replace(tool_calls=last.tool_calls + turn.tool_calls)
        else:
            turns.append(turn)
    return tuple(turns)


def _message(value: object) -> Message:
    if isinstance(value, Message):
        return value
    if not isinstance(value, Mapping):
        raise UserError(f"a message needs a role and a content, and this is {value!r:.40}")
    role, words = role_of(value), value.get("content", value.get("value"))
    if not role:
        if (given := value.get("role", value.get("from"))) is None:
            raise UserError(
                f"a message needs a role, and this has the keys {join_first([*map(str, value)])}. "
                "If one of them holds the messages, give its path in --data.columns, as COLUMN.KEY"
            )
        raise UserError(
            f"a message has the role {given!r:.40}; use system, user, assistant or tool"
        )
    if kind := next(filter(value.get, OTHER_MEDIA), None):
        raise UserError(f"a message has {kind}, and only text and images can be read")
    listed = value.get("images") or value.get("image")
    if listed or (isinstance(words, list) and any(map(_is_image_part, words))):
        if role != "user":
            raise UserError(f"only the user can show an image, and the {role} does")
        return _message_with_images(words, listed)
    if role == "assistant" and len(value) == 2 and isinstance(words, str):
        return Message(role, _checked(words))
    if role in ("assistant", _CALL):
        return _assistant_message(value, words, role == _CALL)
    if role == "tool":
        is_text = isinstance(words, str) or (isinstance(words, list) and all(map(_is_part, words)))
        result = _words(words if is_text else json.dumps(words, ensure_ascii=False))
        call_id, name = (_checked(str(value.get(key) or "")) for key in ("tool_call_id", "name"))
        return Message(role, result, tool_call_id=call_id, name=name)
    tools = read_tools(value.get("tools") or value.get("functions")) if role == "system" else ""
    return Message(role, _words(words), tools=tools)


def _message_with_images(words: Any, listed: Any) -> Message:
    """Reads a user message whose images are content parts, or are `listed` under `images`."""
    parts: list[Any] = words if isinstance(words, list) else [words or ""]
    held = [
        next(filter(None, map(part.get, ("image", "image_url", "url", "path", "value"))), None)
        for part in filter(_is_image_part, parts)
    ]
    images = [Image("") if source is None else as_image(source) for source in held]
    if listed and not any(image.source for image in images):
        images = list(map(as_image, listed if isinstance(listed, list) else [listed]))
    text = _words([MARK if _is_image_part(part) else part for part in parts])
    return with_images(Message("user", text), tuple(images))


def _assistant_message(value: Mapping[str, Any], words: Any, is_call: bool) -> Message:
    reasoning = next(filter(None, map(value.get, _REASONING_KEYS)), "")
    calls: tuple[ToolCall, ...]
    if is_call and isinstance(words, str) and words.lstrip().startswith(OPEN):
        reasoning, words = split_reasoning(words)
    if is_call:
        calls, words = read_tool_calls(words), ""
    else:
        calls = read_tool_calls(value.get("tool_calls") or value.get(_CALL))
    parts = words if isinstance(words, list) else []
    if isinstance(words, list):
        thoughts = [part for part in words if _part_type(part) in _REASONING_KEYS]
        called = [part for part in words if _part_type(part) in (_CALL, "tool_call")]
        reasoning = reasoning or list(map(_part_value, thoughts))
        calls += tuple(
            call for part in called for call in read_tool_calls(_part_value(part) or part)
        )
        words = [part for part in words if part not in thoughts and part not in called]
    text = _words("" if words is None and (calls or reasoning) else words)
    return Message(
        "assistant",
        text,
        _words(reasoning) if isinstance(reasoning, str | list) else "",
        calls,
        loss=_is_trained(value, parts, text),
        prefix=value.get("prefix") is True,
    )


def _is_trained(message: Mapping[str, Any], parts: list[Any], text: str) -> bool:
    """Tells whether a message carries loss, from its own flags and those of its parts or spans.

    Raises UserError if only a part of the message is marked.
    """

    def is_on(fields: Mapping[str, Any]) -> bool:
        flags = (str(fields.get(key)).lower() for key in _LOSS_KEYS)
        return {"false", "0", "0.0", "no"}.isdisjoint(flags)

    spans = next(filter(None, map(message.get, _SPAN_KEYS)), None)
    marked = [*parts, *(spans if isinstance(spans, list) else [])]
    flags = {is_on(part) for part in marked if isinstance(part, Mapping)}
    if len(flags) > 1 or (spans and not _spans_cover(spans, text)):
        raise UserError(
            "only a part of a message is marked to be trained, and a message is trained whole. "
            "Move what is not trained into a prefill at the end of the prompt, or remove the marks"
        )
    return is_on(message) and all(flags)


def _spans_cover(spans: Any, text: str) -> bool:
    """Tells whether the spans cover all of the text but white space. `end_offset` is inclusive."""
    covered, offsets = set[int](), range(len(text))
    with suppress(TypeError, ValueError, KeyError, OverflowError):
        for span in spans:
            covered.update(offsets[int(span["begin_offset"]) : int(span["end_offset"]) + 1])
    return all(at in covered or text[at].isspace() for at in offsets)


def _part_value(part: Mapping[str, Any]) -> Any:
    """Returns what a typed part holds, which lies under its type, `text` or `value`."""
    held = (part.get(key) for key in (part["type"], "thinking", "text", "value"))
    return next((value for value in held if value is not None), "")


def _words(words: object) -> str:
    if isinstance(words, list):
        words = "".join(map(_part, words))
    if not isinstance(words, str):
        raise UserError(f"a message's content must be text, and is {words!r:.40}")
    return _checked(words)


def _part_type(part: object) -> object:
    return part.get("type") if isinstance(part, Mapping) else None


def _is_part(part: object) -> bool:
    return _part_type(part) in ("text", *_IMAGE_PARTS, *OTHER_MEDIA)


def _is_image_part(part: object) -> bool:
    return _part_type(part) in _IMAGE_PARTS


def _part(part: object) -> str:
    if isinstance(part, str):
        return part
    held = part if isinstance(part, Mapping) else {}
    words = next((held[key] for key in ("text", "value") if held.get(key) is not None), None)
    if held.get("type", "text") != "text" or not isinstance(words, str):
        kind = held.get("type", part)
        raise UserError(
            f"a message has a part of type {kind!r:.30}, and only text and images can be read"
        )
    return words

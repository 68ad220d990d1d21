"""Turns a stored prompt or reply into what the labelling page shows of it."""

import json
from typing import Any

from markdown_it import MarkdownIt

from rwkv_rlhf.support.images import Image
from rwkv_rlhf.text import Message, as_text
from rwkv_rlhf.text.image_marks import MARK, locate_images
from rwkv_rlhf.text.messages import Turns, as_messages
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning

_PREVIEW_SIDE = 1280  # pixels
# Raw HTML is escaped. Links and images stay as they were typed, so that nothing is loaded from
# elsewhere, and no address or definition is hidden from the person who judges the reply.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable(
    ["link", "image", "autolink", "reference"]
)


def stored_turns(stored: Any, role: str) -> Turns:
    """Returns one part of a `Pair` as messages. A string becomes one message with that role."""
    return as_messages(stored if isinstance(stored, str) else locate_images(as_text(stored)), role)


def render_turn(turn: Message) -> dict[str, Any]:
    """Returns a message's role, reasoning, tools and calls, and its texts and images in order."""
    reasoning, answer = turn.reasoning_content, turn.content
    # A reply that only mentions a tag, or never closes it, is shown whole.
    opens_with_reasoning = answer.lstrip().startswith(f"{OPEN}>") and CLOSE in answer
    if turn.role == "assistant" and opens_with_reasoning and not (reasoning or turn.images):
        reasoning, answer = split_reasoning(answer)
    first, *rest = answer.split(MARK, len(turn.images))
    parts = [_text(first, turn.role)]
    for image, words in zip(turn.images, rest, strict=True):
        parts += [_preview(image), _text(words, turn.role)]
    return {
        "role": turn.role,
        "reasoning": _text(reasoning, turn.role),
        "tools": turn.tools and _indented(turn.tools),
        "parts": [part for part in parts if part],
        "calls": [{"name": x.name, "arguments": _indented(x.arguments)} for x in turn.tool_calls],
    }


def _text(words: str, role: str) -> dict[str, str]:
    if not words.strip():
        return {}
    return {"text": words} if role == "tool" else {"text": words, "html": _as_html(words)}


def _as_html(markdown: str) -> str:
    tokens = _MARKDOWN.parse(markdown)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # the page allows no inline styles
            token.attrSet("class", str(style).removeprefix("text-align:"))
    return str(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


def _preview(image: Image) -> dict[str, str]:
    return {"image": image.as_data_uri(_PREVIEW_SIDE)}


def _indented(json_text: str) -> str:
    return json.dumps(json.loads(json_text), ensure_ascii=False, indent=2)

"""Divides a reply's text into OpenAI's `reasoning_content`, `content` and `tool_calls`."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rwkv_rlhf.generation import Reply
from rwkv_rlhf.text.reasoning import CLOSE, OPEN, split_reasoning, without_partial_marker
from rwkv_rlhf.text.tool_calls import parse_answer, text_before_calls

_OPENING_TAG = f"{OPEN}>"


@dataclass(frozen=True)
class ReplyReader:
    """Reads the replies to one request, whole or while they are generated.

    Only a block that opens the reply is reasoning, so that a stream never takes anything back.
    """

    opens_reasoning: bool  # whether the prompt ends in an open reasoning block
    tool_names: Collection[str] = ()
    max_calls: int | None = None

    def settled_fields(self, text: str) -> dict[str, str]:
        """Returns the start of each text field that the rest of a reply can no longer change."""
        if _OPENING_TAG.startswith(text):
            return {}
        reasoning, answer = self._split(text)
        if reasoning and CLOSE not in text:
            reasoning = without_partial_marker(reasoning, CLOSE).rstrip()
        content = text_before_calls(answer, self.tool_names)
        return {"reasoning_content": reasoning, "content": content}

    def message(self, reply: Reply) -> tuple[dict[str, Any], str | None]:
        """Returns a finished reply's message and finish reason. A malformed call stays text."""
        reasoning, answer = self._split(reply.text)
        turn = parse_answer(
            answer, self.tool_names if reply.stopped else (), self.max_calls
        ).message
        message: dict[str, Any] = {"role": "assistant", "content": turn.content}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        if not turn.tool_calls:
            return message, reply.finish_reason
        calls = [
            {
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in turn.tool_calls
        ]
        return message | {"content": turn.content or None, "tool_calls": calls}, "tool_calls"

    def _split(self, text: str) -> tuple[str, str]:
        has_reasoning = self.opens_reasoning or text.startswith(_OPENING_TAG)
        return split_reasoning(text) if has_reasoning else ("", text)

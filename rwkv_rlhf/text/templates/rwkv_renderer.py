"""The chat template of RWKV's World and G1 models.

    <end>System: …\\n\\nUser: …\\n\\nAssistant:    then    ` …\\n\\n<end>`

The end token opens a text as it does in pre-training, where it separates documents. Some of RWKV's
tools stop a reply at a blank line and others at the end token, so the last reply has both.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, ClassVar

from rwkv_rlhf.text.image_marks import encode_with_images
from rwkv_rlhf.text.messages import Message, Turns, compact_json
from rwkv_rlhf.text.reasoning import CLOSE, OPEN
from rwkv_rlhf.text.templates.renderer import (
    Ending,
    Piece,
    Pieces,
    Renderer,
    join_prefill,
    unsaid_part,
)

_THINKING = {None: "", True: OPEN, False: f"{OPEN}>{CLOSE}\n"}
_BLANK_LINES = re.compile(r"\n{2,}")


class RWKVRenderer(Renderer):
    """A renderer for RWKV's `User:` and `Assistant:` template.

    Each assistant turn is tokenised separately, so it has the same tokens in a prompt as in a
    response.
    """

    speakers: ClassVar = {"system": "System:", "user": "User:", "assistant": "Assistant:"}
    gap = " "

    @property
    def stop_strings(self) -> list[str]:
        return ["\n\nUser:"]

    def reply_opening(self, history: Turns, prefill: str, thinking: bool | None) -> str:
        text = self.as_reply_text(prefill.replace("\r\n", "\n"))
        return text.lstrip().rstrip(" ") or _THINKING[thinking]

    def encode_prompt(
        self, history: Turns, prefill: str, thinking: bool | None = None
    ) -> list[int]:
        turns = (*self.visible(history), Message("assistant", ""))
        texts = [text for text, _ in self._texts(turns)]
        if opening := self.reply_opening(history, prefill, thinking):
            texts[-1] = self.gap + opening
        tokens = [self.tokenizer.eos_token_id]
        for text in filter(None, texts):
            tokens += self._encode(text)
        return tokens

    def encode_response(
        self, history: Turns, prefill: str, prompt: list[int], turns: Turns, ending: Ending
    ) -> list[Pieces]:
        whole, sequences = history + join_prefill(prefill, turns), []
        starts = [len(history), *self._new_starts(whole, len(history), bool(prefill))]
        for start, end in pairwise([*starts, None]):
            part = whole[start:end]
            texts = self._texts(part, is_last=end is None)[part[0].role == "assistant" :]
            if end is None:
                texts[-1] = (texts[-1][0] + self._last_turn_end(ending), texts[-1][1])
            context = prompt if start == len(history) else self.encode_prompt(whole[:start], "")
            if prefill and start == len(history):
                opening = (self.gap + self.reply_opening(history, prefill, None)).rstrip(" ")
                if texts[0][0].startswith(opening):
                    texts[0] = (texts[0][0].removeprefix(opening), texts[0][1])
                else:  # joining them has changed the white space at the prefill's end
                    context = self.encode_prompt(history, "")
            pieces = [Piece(self._encode(text), is_trained) for text, is_trained in texts]
            sequences.append([Piece(context, False), *pieces])
        if ending is not Ending.NOTHING:
            sequences[-1].append(Piece([self.tokenizer.eos_token_id], whole[-1].loss))
        return sequences

    def encode_continuation(
        self, sampled: Sequence[int], turns: Turns, thinking: bool | None
    ) -> list[int]:
        empty = Message("assistant", "")
        _, turn_end, *texts = (text for text, _ in self._texts((empty, *turns, empty)))
        said = self.tokenizer.decode([x for x in sampled if x != self.tokenizer.eos_token_id])
        opening = (self.gap + _THINKING[thinking]).rstrip(" ")
        pieces = filter(None, (unsaid_part(turn_end, said), *texts, opening))
        return [token for piece in pieces for token in self.tokenizer.encode(piece)]

    def _encode(self, text: str) -> list[int]:
        return encode_with_images(text, self.tokenizer.encode)

    def _new_starts(self, turns: Turns, first: int, has_prefill: bool) -> Iterator[int]:
        """Yields the indices of the assistant turns that need a new sequence.

        Such a turn sees an earlier turn changed from how that one was generated.
        """
        if not (has_prefill or self.drop_earlier_reasoning):
            return
        own = [index for index in range(first, len(turns)) if turns[index].role == "assistant"]
        for before, index in pairwise(own):
            as_written = (*self.visible(turns[:before]), *turns[before:index])
            if (has_prefill and before == first) or self.visible(turns[:index]) != as_written:
                yield index

    def _texts(self, turns: Turns, is_last: bool = True) -> list[tuple[str, bool]]:
        """Returns the turns as pieces of text, each with whether it is trained.

        The last turn is left open if `is_last`, and is otherwise ended as before a reply.
        """
        texts, by_assistant = [("", False)], False
        for number, turn in enumerate(turns):
            text, is_trained = texts.pop()
            speaker = self.speakers["user" if turn.role == "tool" else turn.role]
            end, start = self._between(speaker) if number else ("", speaker)
            if by_assistant:
                texts.append((text + end, is_trained))
            text = start if by_assistant else text + end + start
            if by_assistant := turn.role == "assistant":
                texts += [(text, False), (self._words(turn), turn.is_trained)]
            else:
                texts.append((text + self._words(turn), False))
        if not is_last:
            texts[-1] = (texts[-1][0] + self._between(self.speakers["assistant"])[0], texts[-1][1])
        return texts

    def _between(self, speaker: str) -> tuple[str, str]:
        """Returns the text between two turns: what ends the first, and what starts the second.

        Here the next speaker's name is trained with a reply, since writing it stops the reply.
        """
        return f"\n\n{speaker}", ""

    def _last_turn_end(self, ending: Ending) -> str:
        return "\n\n" if ending is Ending.BLANK_LINE_AND_STOP else ""

    def _words(self, message: Message) -> str:
        """Returns what follows the speaker's name in a turn."""
        words = message_text(message)
        return f" {self.as_reply_text(words) if message.role == 'assistant' else words}".rstrip()


def message_text(message: Message) -> str:
    """Returns a message with its reasoning, calls or tool definitions, cleaned as G1 expects."""
    if message.role == "assistant":
        return message.assistant_text().replace("\r\n", "\n").strip()
    words = message.content.replace("\r\n", "\n").strip()
    if message.role == "tool":
        words = f"Function output:\n{words}".rstrip()
    if message.tools:
        entries = ",\n".join(_tool_entry(tool["function"]) for tool in json.loads(message.tools))
        words = f"{words}\nTools:\n[\n{entries}\n]\nReturn only a JSON function call.".lstrip()
    return _BLANK_LINES.sub("\n", words)  # a blank line would end the turn


def _tool_entry(function: dict[str, Any]) -> str:
    """Formats a tool definition as G1 lists it, with `required` if some arguments are optional."""
    schema: Any = next(
        filter(None, map(function.get, ("parameters", "arguments", "input_schema"))), {}
    )
    entry = {key: value for key, value in function.items() if key in ("name", "description")}
    if not isinstance(schema, dict) or not (
        "properties" in schema or schema.get("type") == "object"
    ):
        return compact_json(entry | {"arguments": schema})
    entry["arguments"] = arguments = schema.get("properties", {})
    required = schema.get("required")
    if (
        isinstance(required, list)
        and isinstance(arguments, dict)
        and len(required) < len(arguments)
    ):
        entry["required"] = required
    return compact_json(entry)

"""Renders conversations with a Jinja chat template: a Hugging Face model's own, or the user's.

A template only says how a whole conversation looks. So each assistant turn is rendered as if it
were the last. It extends the previous turn's token sequence if that sequence is a prefix of its
prompt, and otherwise it starts a new sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.text.image_marks import encode_with_images
from rwkv_rlhf.text.messages import Message, Turns, map_texts, messages_and_tools
from rwkv_rlhf.text.reasoning import (
    CLOSE,
    OPEN,
    common_length,
    continue_prefill,
    opening_tags,
    with_reasoning,
)
from rwkv_rlhf.text.templates.bot_renderer import TYPED_MARK
from rwkv_rlhf.text.templates.control_tokens import TypedTokens, encode_broken
from rwkv_rlhf.text.templates.renderer import (
    Ending,
    Piece,
    Pieces,
    Renderer,
    join_prefill,
    reasoning_and_answer,
    unsaid_part,
)
from rwkv_rlhf.text.transcripts import BOT_MARK, without_forged_turns

# These characters stand in for a message's text, to see what the template writes around it.
_ASKED, _SAID, _THOUGHT = "\ue000", "\ue001", "\ue002"
_QUESTION, _ANSWER = Message("user", _ASKED), Message("assistant", _SAID)
# The role of a prompt that holds the template already. It stands for all turns up to the reply.
_TEMPLATED = "templated"


class _Turn(NamedTuple):
    """A rendered assistant turn: the text before it, the reply itself, and the text after it."""

    prompt: str
    reply: str  # including the token or text that ends the turn
    tail: str  # what the template closes a conversation with


@dataclass(frozen=True)
class JinjaRenderer(Renderer):
    """A renderer that applies a Jinja chat template.

    The last turn keeps its reasoning even if the template would delete it.
    """

    source: str | None  # None for the tokenizer's own

    @property
    def stop_strings(self) -> list[str]:
        return [] if self._turn_end == self.tokenizer.eos_token else [self._turn_end]

    def split_string_prompt(self, prompt: str) -> tuple[Turns, str]:
        marker, controls = self._after_question, self.tokenizer.control_tokens
        question_end = next((token for token in controls if marker.startswith(token)), marker)
        text = prompt.removeprefix(self.tokenizer.bos_token)
        if not marker or question_end not in text:
            return super().split_string_prompt(text)
        given, found, rest = text.rpartition(marker)
        if found and not any(token in rest for token in controls):
            rest = rest.removeprefix("\n")
            is_default = rest.strip() == self.reply_opening((_QUESTION,), "", None).strip()
            return (Message(_TEMPLATED, given),), "" if is_default else rest
        if not prompt.lstrip().startswith(tuple(controls)):  # it only mentions a control token
            return super().split_string_prompt(text)
        if not text.rstrip().endswith(question_end) or (found and rest.count(question_end) < 2):
            raise UserError("the prompt holds the chat template, and does not end with a question")
        return (Message(_TEMPLATED, text.rstrip().removesuffix(question_end)),), ""

    def without_template(self, reply: str) -> str:
        is_templated = reply.rstrip().endswith(self._turn_end)
        return reply.rstrip().removesuffix(self._turn_end) if is_templated else reply

    def reply_opening(self, history: Turns, prefill: str, thinking: bool | None) -> str:
        return prefill.rstrip(" ") or opening_tags(self._prompt(history, "", thinking))

    def encode_prompt(
        self, history: Turns, prefill: str, thinking: bool | None = None
    ) -> list[int]:
        history, prefill = self._as_plain_text(history), self._plain_prefill(prefill)
        return self._encode(self._prompt(history, prefill, thinking))

    def encode_response(
        self, history: Turns, prefill: str, prompt: list[int], turns: Turns, ending: Ending
    ) -> list[Pieces]:
        whole, encode = self._as_plain_text(history + join_prefill(prefill, turns)), self._encode
        prefill = self._plain_prefill(prefill)
        sequences, known, tail = list[Pieces](), list[int](), ""
        for index in range(len(history), len(whole)):
            if whole[index].is_trained:
                turn = self._turn(whole, index, prefill if index == len(history) else "")
                if ending is Ending.NOTHING and index + 1 == len(whole):
                    said = turn.reply.removesuffix(self.tokenizer.eos_token)
                    turn = _Turn(turn.prompt, said.removesuffix(self._turn_end), "")
                context, reply, tail = encode(turn.prompt), encode(turn.reply), turn.tail
                if not known or context[: len(known)] != known:
                    sequences, known = [*sequences, []], []
                sequences[-1] += [Piece(context[len(known) :], False), Piece(reply, True)]
                known = context + reply
        if not sequences:
            raise UserError("a response has no assistant turn")
        sequences[-1].append(Piece(encode(tail), False))
        return sequences

    def encode_continuation(
        self, sampled: Sequence[int], turns: Turns, thinking: bool | None
    ) -> list[int]:
        history = (_QUESTION, _ANSWER, *self._as_plain_text(turns))
        text = self._prompt(history, "", thinking).partition(_SAID)[2]
        _, turn_end, rest = (
            text.partition(self._turn_end) if self._turn_end in text else ("", "", text)
        )
        last = self.tokenizer.decode(sampled[-1:]) or self.tokenizer.eos_token
        if {last, turn_end} <= {*self.tokenizer.control_tokens}:  # any of several may end a turn
            turn_end = ""
        turn_end = unsaid_part(turn_end, self.tokenizer.decode(sampled))
        return self._encode(turn_end + rest)

    def _encode(self, text: str) -> list[int]:
        return encode_with_images(text, lambda x: encode_broken(x, self.tokenizer.encode_rendered))

    def _as_plain_text(self, turns: Turns) -> Turns:
        """Keeps the text of each message from starting or ending a turn."""

        def plain(turn: Message) -> Message:
            if self._turn_end == BOT_MARK:
                turn = map_texts(turn, lambda text: text.replace(BOT_MARK, TYPED_MARK))
            elif self._turn_end not in self.tokenizer.control_tokens:  # words alone mark the turns
                turn = turn._replace(
                    content=without_forged_turns(turn.content),
                    reasoning_content=without_forged_turns(turn.reasoning_content),
                )
            return self._typed_tokens.break_in(turn)

        return tuple(turn if turn.role == _TEMPLATED else plain(turn) for turn in turns)

    def _plain_prefill(self, prefill: str) -> str:
        return self._as_plain_text((Message("assistant", prefill),))[0].content

    @cached_property
    def _typed_tokens(self) -> TypedTokens:
        shown = self._render((_QUESTION, _ANSWER, _QUESTION), opens_reply=True)
        return TypedTokens.of_template(self.tokenizer, f"{self.source or ''}{shown}")

    def _prompt(self, history: Turns, prefill: str, thinking: bool | None) -> str:
        prefill = prefill.rstrip(" ")
        if prefill and not prefill.lstrip().startswith(OPEN):  # as `continue_final_message` does
            rendered = self._render((*history, Message("assistant", prefill + _SAID)))
            return rendered.rpartition(_SAID)[0]
        text = self._render(history, opens_reply=True, thinking=thinking)
        tags = opening_tags(text)
        if prefill:
            return text.removesuffix(tags) + prefill.lstrip()
        if thinking is None or self._has_thinking_switch:
            return text
        if thinking:
            return text if tags and CLOSE not in tags else f"{text.removesuffix(tags)}{OPEN}>\n"
        return text.removesuffix(tags) + f"{OPEN}>\n\n{CLOSE}\n\n" if tags else text

    def _turn(self, turns: Turns, index: int, prefill: str) -> _Turn:
        history, turn = turns[:index], turns[index]
        reasoning, prompt = reasoning_and_answer(turn)[0], self._prompt(history, prefill, None)
        if reasoning and not prefill and self._closes_reasoning:
            prompt = self._prompt(history, "", thinking=True)
        newest = self._render(turns[: index + 1])
        rest = newest[len(prompt) :]
        if not newest.startswith(prompt) or (not prefill and reasoning not in rest):
            rest = self._rebuild_reply(history, turn, prompt, prefill)
        reply, tail = self._split_at_turn_end(rest, is_last=index + 1 == len(turns))
        if index + 1 < len(turns) and not reasoning:
            # Where later turns show it without an empty block of reasoning, no fork is needed.
            whole = self._render(turns)
            before, end, after = whole[len(prompt) :].partition(self._turn_end)
            if whole.startswith(prompt) and end and reply.endswith(before + end):
                reply, tail = before + end, after
        return _Turn(prompt, reply, tail)

    def _rebuild_reply(self, history: Turns, turn: Message, prompt: str, prefill: str) -> str:
        """Builds the reply's text if the rendered turn does not continue the generation prompt."""
        reasoning, answer = reasoning_and_answer(turn)
        bare = turn._replace(content=answer.strip(), reasoning_content="")
        marked = self._render((*history, bare._replace(content=_SAID + bare.content)))
        if not bare.content and _SAID not in marked:  # it shows the calls alone
            marked = self._render((*history, _ANSWER))
            rendered = self._render((*history, bare))
            body = rendered[common_length(marked, rendered) :]
        elif _SAID in marked:
            body = marked.partition(_SAID)[2]
        else:
            raise UserError("the chat template does not show the reply")
        if prefill:
            return turn.content.strip().removeprefix(prefill.strip(" ")) + body[len(bare.content) :]
        tags = opening_tags(prompt)
        if CLOSE[:-1] in tags or not (tags or reasoning):
            return body if tags.rstrip() != f"{OPEN}>{CLOSE[:-1]}" else f">{body}"
        block = continue_prefill(tags, f"{OPEN}>\n{reasoning}\n{CLOSE}\n\n")
        return block[len(tags) :] + body

    def _split_at_turn_end(self, text: str, is_last: bool) -> tuple[str, str]:
        before, end, after = text.rpartition(self._turn_end)
        if end and not self._turn_end[0].isspace():
            return before + end, after
        if text.rstrip().endswith(tuple(self.tokenizer.control_tokens)):  # as a tool call may
            return text.rstrip(), text[len(text.rstrip()) :]
        # Only the next speaker's name ends a turn, and after the last turn there is none.
        if is_last and self._turn_end not in self.tokenizer.control_tokens:
            return text + self.tokenizer.eos_token, ""
        return text.rstrip() + self._turn_end if self._turn_end[
            0
        ].isspace() else text + self._turn_end, ""

    @cached_property
    def _turn_end(self) -> str:
        """The control token or `✿` after a reply, or else the start of the user's next turn."""
        after = self._render((_QUESTION, _ANSWER)).rpartition(_SAID)[2]
        between = self._render((_QUESTION, _ANSWER, _QUESTION)).partition(_SAID)[2]
        between = between.partition(_ASKED)[0]
        marks = [*self.tokenizer.control_tokens, BOT_MARK]
        for text in (after, between):
            if found := [token for token in marks if token in text]:
                return min(found, key=text.index)
        return between.rstrip() or self.tokenizer.eos_token

    @cached_property
    def _has_thinking_switch(self) -> bool:
        on, off = (self._render((_QUESTION,), True, thinking) for thinking in (True, False))
        return on != off

    @cached_property
    def _closes_reasoning(self) -> bool:
        """Whether the template turns thinking off by default."""
        return CLOSE[:-1] in opening_tags(self._render((_QUESTION,), opens_reply=True))

    @cached_property
    def _reasoning_field(self) -> str | None:
        """The key of a message from which the template reads reasoning, if it has one."""
        for key in ("reasoning_content", "thinking", "reasoning"):
            messages = [_QUESTION.as_json(), _ANSWER.as_json() | {key: _THOUGHT}]
            if _THOUGHT in self.tokenizer.apply_chat_template(messages, self.source):
                return key
        return None

    @cached_property
    def _after_question(self) -> str:
        """The template's text between a question and its reply, if that has a control token."""
        text = self._render((_QUESTION,), opens_reply=True).rpartition(_ASKED)[2]
        text = text.removesuffix(opening_tags(text)).strip()
        return text if any(token in text for token in self.tokenizer.control_tokens) else ""

    def _render(self, turns: Turns, opens_reply: bool = False, thinking: bool | None = None) -> str:
        if any(turn.role == _TEMPLATED for turn in turns[1:]):
            raise UserError("the prompt holds the chat template already, so tools cannot be added")
        if turns and turns[0].role == _TEMPLATED:
            text = self._render((_QUESTION, *turns[1:]), opens_reply, thinking)
            head, _, rest = text.partition(_ASKED)
            start = self.tokenizer.bos_token if head.startswith(self.tokenizer.bos_token) else ""
            return start + turns[0].content + rest[rest.index(self._after_question[0]) :]
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        try:
            messages, tools = messages_and_tools(tuple(map(self._as_expected, self.visible(turns))))
            for message in messages:
                if "reasoning_content" in message:
                    message[self._reasoning_field or ""] = message.pop("reasoning_content")
            text = self.tokenizer.apply_chat_template(
                messages, self.source, tools=tools, add_generation_prompt=opens_reply, **switches
            )
        except UserError:
            raise
        except Exception as error:  # a template may raise anything
            raise UserError(f"the chat template refuses it: {first_line(error)}") from error
        _check_tools_are_shown(text, turns, tools or [])
        return text

    def _as_expected(self, turn: Message) -> Message:
        """Moves a turn's reasoning to where the template reads it: a field, or `<think>` tags."""
        reasoning, answer = reasoning_and_answer(turn)
        if reasoning and self._reasoning_field:
            return turn._replace(content=answer, reasoning_content=reasoning)
        content = with_reasoning(turn.reasoning_content, turn.content)
        return turn._replace(content=content, reasoning_content="")


def _check_tools_are_shown(text: str, turns: Turns, tools: list[Any]) -> None:
    """Raises UserError if the text lacks a tool or a call, since some templates ignore tools."""
    names = [tool["function"]["name"] for tool in tools]
    names += [call.name for turn in turns for call in turn.tool_calls]
    for name in names:
        if text.count(name) < names.count(name) and name.isascii():  # it may be written escaped
            raise UserError(
                f"the chat template does not show the tool {name:.40}, or a call of it. Give one "
                "that does with --data.chat_template"
            )

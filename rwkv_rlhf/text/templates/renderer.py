"""Defines the interface of renderers, which turn a conversation into tokens, and their helpers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from rwkv_rlhf.text.messages import Message, Turns, split_prefill
from rwkv_rlhf.text.reasoning import continue_prefill, split_reasoning
from rwkv_rlhf.text.tokenizers import Tokenizer
from rwkv_rlhf.text.transcripts import prompt_turns, without_forged_turns


class Piece(NamedTuple):
    """Some tokens, and whether they carry loss."""

    tokens: list[int]
    loss_mask: bool  # true for what the assistant says


Pieces = list[Piece]
"""A whole token sequence, as consecutive pieces."""


class Ending(Enum):
    """What follows the last reply of a conversation."""

    NOTHING = auto()  # the reply was cut off, so the model must not learn to stop there
    STOP = auto()
    BLANK_LINE_AND_STOP = auto()  # the blank line is only written in RWKV's `chat` template


@dataclass(frozen=True)
class Renderer(ABC):
    """The interface that turns a conversation into tokens, for both training and generation.

    A turn is trained after exactly the tokens that `encode_prompt` gives for what precedes it. In
    the methods, `history` is a prompt's finished turns, and `prefill` is the given start of the
    reply.
    """

    tokenizer: Tokenizer
    drop_earlier_reasoning: bool
    gap: ClassVar[str] = ""  # what a reply starts with, after the template's own text

    @property
    @abstractmethod
    def stop_strings(self) -> list[str]:
        """The texts that end a reply, as the end token does."""

    @abstractmethod
    def reply_opening(self, history: Turns, prefill: str, thinking: bool | None) -> str:
        """Returns the start of the reply that the prompt holds: a prefill, or `<think>` tags."""

    @abstractmethod
    def encode_prompt(
        self, history: Turns, prefill: str, thinking: bool | None = None
    ) -> list[int]:
        """Returns all token ids that the model sees before it writes its reply."""

    @abstractmethod
    def encode_response(
        self, history: Turns, prefill: str, prompt: list[int], turns: Turns, ending: Ending
    ) -> list[Pieces]:
        """Returns the token sequences that train the response `turns`, with their loss masks.

        The last sequence is the whole conversation. Any others train the turns that the last one
        shows changed, for example without their reasoning. `prompt` is the result of
        `encode_prompt`.
        """

    @abstractmethod
    def encode_continuation(
        self, sampled: Sequence[int], turns: Turns, thinking: bool | None
    ) -> list[int]:
        """Returns the tokens to append after a sampled turn, so that the conversation continues.

        They are whatever the `sampled` tokens lack of the turn's end marker, then the new `turns`,
        and then the opening of the next assistant turn.
        """

    def split_string_prompt(self, prompt: str) -> tuple[Turns, str]:
        """Returns the history and the prefill of a prompt that may hold the template already."""
        return split_prefill(prompt_turns(prompt))

    def without_template(self, reply: str) -> str:
        """Removes what the template writes after a reply, for a row that has no roles."""
        return reply

    def as_reply_text(self, text: str) -> str:
        """Returns a reply's text, changed as little as needed so that it starts or ends no turn."""
        return without_forged_turns(text)

    def visible(self, turns: Turns) -> Turns:
        """Returns the turns as the model sees them, which may be without earlier reasoning."""
        return without_earlier_reasoning(turns) if self.drop_earlier_reasoning else turns


def without_earlier_reasoning(turns: Turns) -> Turns:
    """Removes the reasoning from the turns before the last user message.

    A tool's result does not count as a user message.
    """
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return (*map(turn_without_reasoning, turns[:last]), *turns[last:])


def reasoning_and_answer(turn: Message) -> tuple[str, str]:
    """Returns a turn's reasoning and its answer, whether the reasoning is in a field or in tags."""
    if turn.reasoning_content or turn.role != "assistant":
        return turn.reasoning_content.strip(), turn.content
    return split_reasoning(turn.content)


def join_prefill(prefill: str, turns: Turns) -> Turns:
    """Returns the response's turns with the prefill prepended to the first one."""
    if not prefill or turns[0].role != "assistant":
        return turns
    rest = turns[0]._replace(tool_calls=()).assistant_text()
    first = turns[0]._replace(content=continue_prefill(prefill, rest), reasoning_content="")
    return (first, *turns[1:])


def unsaid_part(turn_end: str, said: str) -> str:
    """Returns the rest of the end marker `turn_end` that the generated text `said` still lacks.

    The result is empty if the text contains the marker, as its last token may run past the marker.
    """
    if turn_end in said:
        return ""
    lengths = (length for length in range(len(turn_end)) if said.endswith(turn_end[:length]))
    return turn_end[max(lengths, default=0) :]


def turn_without_reasoning(turn: Message) -> Message:
    """Returns the turn without its reasoning, whether that is in a field or in `<think>` tags."""
    if not turn.reasoning_content and "think" not in turn.content:
        return turn
    return turn._replace(content=reasoning_and_answer(turn)[1], reasoning_content="")

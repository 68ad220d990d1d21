"""What turns a conversation into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from rwkv_rlhf.text.messages import Message, Turns, split_prefill
from rwkv_rlhf.text.reasoning import continue_prefill, split_reasoning
from rwkv_rlhf.text.tokenizers import Tokenizer
from rwkv_rlhf.text.transcripts import prompt_turns


class Piece(NamedTuple):
    """Some tokens, and whether they carry loss."""

    tokens: list[int]
    loss_mask: bool  # true for what the assistant says


Pieces = list[Piece]
"""A sequence from its first token on."""


class Ending(Enum):
    """What follows the last reply of a conversation."""

    NOTHING = auto()  # the reply was cut off, so the model must not learn to stop there
    STOP = auto()
    BLANK_LINE_AND_STOP = auto()  # the blank line is only written in RWKV's own template


@dataclass(frozen=True)
class Renderer(ABC):
    """A turn is trained after exactly the tokens that `encode_prompt` gives for what precedes it.

    `history` is a prompt's finished turns, and `prefill` the start of the reply that it holds.
    """

    tokenizer: Tokenizer
    drop_earlier_reasoning: bool

    @property
    @abstractmethod
    def stop_strings(self) -> list[str]:
        """The texts that end a reply, as the end token does."""

    @abstractmethod
    def reply_opening(self, history: Turns, prefill: str, thinking: bool | None) -> str:
        """What `encode_prompt` holds of the reply: the prefill, or the template's own tags."""

    @abstractmethod
    def encode_prompt(
        self, history: Turns, prefill: str, thinking: bool | None = None
    ) -> list[int]:
        """All that the model sees before it writes."""

    @abstractmethod
    def encode_response(
        self, history: Turns, prefill: str, prompt: list[int], turns: Turns, ending: Ending
    ) -> list[Pieces]:
        """The last sequence is the whole conversation. Any others hold turns that it shows changed.

        `prompt` is the result of `encode_prompt`.
        """

    @abstractmethod
    def encode_continuation(
        self, sampled: Sequence[int], turns: Turns, thinking: bool | None
    ) -> list[int]:
        """What follows a turn's tokens: the rest of its end, those turns, and the next start."""

    def split_string_prompt(self, prompt: str) -> tuple[Turns, str]:
        """Returns the history and the prefill of a prompt that may hold the template already."""
        return split_prefill(prompt_turns(prompt))

    def without_template(self, reply: str) -> str:
        """Removes what the template writes after a reply, for a row that has no roles."""
        return reply

    def visible(self, turns: Turns) -> Turns:
        """As the model is shown them."""
        return without_earlier_reasoning(turns) if self.drop_earlier_reasoning else turns


def without_earlier_reasoning(turns: Turns) -> Turns:
    """Only the turns since the user's last keep theirs. A tool's result is not the user's."""
    last = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return (*map(turn_without_reasoning, turns[:last]), *turns[last:])


def reasoning_and_answer(turn: Message) -> tuple[str, str]:
    """Whether the reasoning came in its own field or in tags."""
    if turn.reasoning_content or turn.role != "assistant":
        return turn.reasoning_content.strip(), turn.content
    return split_reasoning(turn.content)


def join_prefill(prefill: str, turns: Turns) -> Turns:
    """The response, with the prefill as the start of its first turn."""
    if not prefill or turns[0].role != "assistant":
        return turns
    rest = turns[0]._replace(tool_calls=()).assistant_text()
    first = turns[0]._replace(content=continue_prefill(prefill, rest), reasoning_content="")
    return (first, *turns[1:])


def unsaid_part(turn_end: str, said: str) -> str:
    """What is missing of the text that ends a turn. The last token may have run past it."""
    if turn_end in said:
        return ""
    lengths = (length for length in range(len(turn_end)) if said.endswith(turn_end[:length]))
    return turn_end[max(lengths, default=0) :]


def turn_without_reasoning(turn: Message) -> Message:
    """Whether that came in its own field or in tags."""
    if not turn.reasoning_content and "think" not in turn.content:
        return turn
    return turn._replace(content=reasoning_and_answer(turn)[1], reasoning_content="")

"""Records as token ids, cut to length."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rwkv_rlhf.data.record import Record, comparisons
from rwkv_rlhf.packing import Span, TokenKind, span
from rwkv_rlhf.text import ChatFormat, Text
from rwkv_rlhf.text.messages import content


class Example(NamedTuple):
    """A record as tokens. Each token's kind says whether it carries loss."""

    prompt: Span
    responses: tuple[Span, ...]
    margin: float = 0.0
    characters: tuple[int, ...] = ()  # in each response before it was cut
    ranks: tuple[int, ...] = ()
    probability: float = 1.0
    record: Record | None = None  # kept for a prompt, whose text a reward will need

    @property
    def num_tokens(self) -> int:
        """With the prompt counted once."""
        return len(self.prompt) + sum(map(len, self.responses))

    @property
    def response_lengths(self) -> list[int]:
        """The tokens that carry loss, in each response."""
        return [int((response[:, 1] == TokenKind.RESPONSE).sum()) for response in self.responses]

    def sequences(self) -> list[Span]:
        """The prompt joined with each response."""
        return [np.concatenate([self.prompt, response]) for response in self.responses]

    def comparisons(self) -> list[tuple[int, int, float]]:
        """For each two responses: their indices, and the probability that the first wins."""
        return comparisons(len(self.responses), self.ranks, self.probability)


class Truncation(NamedTuple):
    """The most tokens in a prompt and one response."""

    max_length: int
    # A reward is always read at the end token. A language model must not learn to stop mid-word.
    keep_eos: bool = True


def encode(record: Record, chat_format: ChatFormat) -> Example:
    """Tokenises a record, at its full length."""
    with_roles = not record.document and chat_format.shows_roles(record.prompt, *record.responses)

    def encode_response(text: Text) -> Span:
        pieces = chat_format.encode_response(text, with_roles, record.prompt)
        return np.concatenate(
            [
                span(tokens, TokenKind.RESPONSE if own else TokenKind.PROMPT)
                for tokens, own in pieces
            ]
        )

    return Example(
        span(chat_format.encode_prompt(record.prompt, with_roles), TokenKind.PROMPT),
        tuple(map(encode_response, record.responses)),
        record.margin,
        tuple(len(content(response)) for response in record.responses),
        record.ranks,
        record.probability,
        None if record.responses else record,
    )


def truncate(example: Example, truncation: Truncation) -> Example:
    """The prompt loses its start, but keeps a quarter of the length. Responses lose their end."""
    max_length = truncation.max_length
    longest = max(map(len, example.responses), default=0)
    kept = min(len(example.prompt), max(max_length - longest, max_length // 4))
    if kept == len(example.prompt) and kept + longest <= max_length:
        return example
    prompt = np.delete(example.prompt, slice(1, 1 + len(example.prompt) - kept), axis=0)
    remaining = max_length - kept
    tail = slice(remaining - 1, -1) if truncation.keep_eos else slice(remaining, None)
    responses = tuple(np.delete(response, tail, axis=0) for response in example.responses)
    return example._replace(prompt=prompt, responses=responses)


def truncate_and_count(
    whole: Example, truncation: Truncation, counts: Counter[str]
) -> Example | None:
    """Counts all that is cut or dropped."""
    example = truncate(whole, truncation)
    if _identical(example.responses):
        why = "identical" if _identical(whole.responses) else "identical once cut"
        counts[f"dropped, responses {why}"] += 1
        return None
    counts["with the prompt cut"] += len(example.prompt) < len(whole.prompt)
    counts["with a response cut"] += _longest(example) < _longest(whole)
    counts["with an empty response"] += 0 in example.characters
    return example


def _longest(example: Example) -> int:
    return max(map(len, example.responses), default=0)


def _identical(responses: Sequence[Span]) -> bool:
    return len(responses) > 1 and all(
        np.array_equal(responses[0], response) for response in responses[1:]
    )

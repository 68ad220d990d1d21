"""Tokenises records into examples, and truncates them to the maximum length."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from rwkv_rlhf.data.record import Ratings, Record, comparisons
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.packing import NO_IMAGES, Images, Span, TokenKind, shared_length, span
from rwkv_rlhf.support.image_tokens import digests_and_places
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.text.image_marks import images_by_digest
from rwkv_rlhf.text.messages import as_messages, content
from rwkv_rlhf.text.steps import split_steps
from rwkv_rlhf.text.templates.renderer import Pieces, without_earlier_reasoning
from rwkv_rlhf.text.templates.rwkv_renderer import RWKVRenderer

EARLIER_REASONING = (
    "in which a reply sees earlier turns' reasoning (--data.drop_earlier_reasoning true hides it)"
)
MAX_UNTRUNCATED_TOKENS = 2_000_000  # in a prompt plus one response


class Fork(NamedTuple):
    """A branch off a response, which holds a turn as the model would have written it.

    It is needed where later turns see that turn changed, for example without its reasoning.
    """

    response: int
    start: int  # the number of that response's tokens that come before the branch
    tokens: Span


class Example(NamedTuple):
    """A tokenised record: a prompt and its responses.

    Each token has a kind, which says whether it carries loss.
    """

    prompt: Span
    responses: tuple[Span, ...]
    margin: float = 0.0
    characters: tuple[int, ...] = ()  # the length of each response before truncation
    ranks: tuple[int, ...] = ()
    probability: float = 1.0
    record: Record | None = None  # kept for a prompt, whose text a reward will need
    forks: tuple[Fork, ...] = ()
    labels: tuple[bool, ...] = ()  # of the responses, or of the one response's steps
    ratings: Ratings = ()
    images: Images = NO_IMAGES

    @property
    def num_tokens(self) -> int:
        """The number of tokens in the example, counting the prompt and any shared prefix once."""
        in_forks = sum(len(fork.tokens) for fork in self.forks)
        return len(self.prompt) + sum(map(len, self.responses)) + in_forks

    @property
    def longest_response(self) -> int:
        """The number of tokens after the prompt in the example's longest sequence."""
        in_forks = (fork.start + len(fork.tokens) for fork in self.forks)
        return max([*map(len, self.responses), *in_forks], default=0)

    @property
    def response_lengths(self) -> list[int]:
        """The number of tokens that carry loss in each response, including its forks."""
        return [
            sum(int((branch[:, 1] == TokenKind.RESPONSE).sum()) for branch in self.branches(index))
            for index in range(len(self.responses))
        ]

    def branches(self, index: int) -> list[Span]:
        """Returns the tokens after the prompt for each fork of a response, then the response."""
        response, forks = self.responses[index], [f for f in self.forks if f.response == index]
        return [*(np.concatenate([response[: f.start], f.tokens]) for f in forks), response]

    def sequences(self) -> list[Span]:
        """Returns every whole sequence: the prompt joined with each branch of each response."""
        return [
            np.concatenate([self.prompt, branch])
            for index in range(len(self.responses))
            for branch in self.branches(index)
        ]

    def comparisons(self) -> list[tuple[int, int, float]]:
        """Returns (i, j, P(i is preferred to j)) for each pair i < j of the responses."""
        return comparisons(len(self.responses), self.ranks, self.probability)


class Truncation(NamedTuple):
    """The limit on the tokens in a prompt plus one response, and whether the end token is kept."""

    max_length: int | None  # None truncates nothing
    # A reward is always read at the end token. A language model must not learn to stop mid-word.
    keep_eos: bool = True

    @property
    def for_reward(self) -> bool:
        """Whether the examples are for a reward model rather than a language model."""
        return self.keep_eos


def encode(record: Record, chat_format: ChatFormat, for_reward: bool) -> Example:
    """Tokenises a record, at its full length, for a reward model or for a language model."""
    with_roles = not record.document and chat_format.shows_roles(record.prompt, *record.responses)
    if record.responses and chat_format.thinking is not None:  # it says itself whether it thinks
        chat_format = replace(chat_format, thinking=None)
    tokens = chat_format.encode_prompt(record.prompt, with_roles)
    if chat_format.step_separator:
        return _encode_steps(record, tokens, chat_format, with_roles)
    encoded = [
        chat_format.encode_response(record.prompt, tokens, text, with_roles, for_reward, is_cut_off)
        for text, is_cut_off in zip(record.responses, record.cut_off or repeat(False), strict=False)
    ]
    prompt, forks = span(tokens, TokenKind.PROMPT), list[Fork]()
    if all(len(sequences) == 1 and sequences[0][0].tokens == tokens for sequences in encoded):
        responses = [_joined(pieces[1:]) for (pieces,) in encoded]
    else:
        spans = [list(map(_joined, sequences)) for sequences in encoded]
        shared = min(shared_length(prompt, sequence) for group in spans for sequence in group)
        prompt, responses = prompt[:shared], [group[-1][shared:] for group in spans]
        for index, (*earlier, whole) in enumerate(spans):
            for sequence in earlier:
                start = shared_length(whole, sequence)
                if len(trained := np.flatnonzero(sequence[:, 1])):
                    forks.append(Fork(index, start - shared, sequence[start : trained[-1] + 1]))
    return Example(
        prompt,
        tuple(responses),
        record.margin,
        tuple(len(content(response)) for response in record.responses),
        record.ranks,
        record.probability,
        None if record.responses else record,
        tuple(forks),
        record.labels,
        record.ratings,
        images_by_digest(record.prompt, *record.responses),
    )


def images_of(examples: Iterable[Example]) -> Images:
    """Returns all images in the examples, by digest."""
    return {digest: image for example in examples for digest, image in example.images.items()}


def steps_of(record: Record, separator: str) -> list[list[str]]:
    """Returns the steps of each response, split at `separator` unless the data lists them.

    Steps that the data lists may contain the separator.
    """
    if record.steps:
        return [[text for text, _ in record.steps]]
    return [split_steps(response, separator) for response in record.responses]


def step_span(chat_format: ChatFormat, step: str, is_first: bool, with_roles: bool) -> Span:
    """Tokenises one step for a process reward model.

    Only the last token is marked as carrying loss, since the step's reward is read there.
    """
    tokens = span(chat_format.encode_step(step, is_first, with_roles), TokenKind.PROMPT)
    tokens[-1, 1] = TokenKind.RESPONSE
    return tokens


def count_earlier_reasoning(record: Record, chat_format: ChatFormat, counts: Counter[str]) -> None:
    """Counts the record in `counts` if a reply in it sees the reasoning of earlier turns.

    Templates differ in this, so the user is told when RWKV's template shows that reasoning.
    """
    if chat_format.drop_earlier_reasoning or not isinstance(chat_format.renderer, RWKVRenderer):
        return
    turns = as_messages(record.prompt, "user")
    turns += as_messages(record.responses[0], "assistant") if record.responses else ()
    if len(turns) > 2 and without_earlier_reasoning(turns) != turns:
        counts[EARLIER_REASONING] += 1


def truncate(example: Example, truncation: Truncation) -> Example:
    """Truncates an example so that its prompt plus any one response fits the maximum length.

    The prompt loses its start but keeps at least a quarter of the length, and then responses lose
    their end. The prompt keeps its images, and a response is never cut inside an image. Raises
    UserError if the images leave no room for text.
    """
    max_length, longest = truncation.max_length, example.longest_response
    length = len(example.prompt) + longest
    if max_length is None and length > MAX_UNTRUNCATED_TOKENS:
        raise UserError(
            f"it has {length:,} tokens, and the limit is {MAX_UNTRUNCATED_TOKENS:,}. To truncate "
            "it, set data.max_length"
        )
    if max_length is None or length <= max_length:
        return example
    text = np.flatnonzero(example.prompt[:, 0] >= 0)
    in_images = len(example.prompt) - len(text)
    if (room := max_length - in_images) < 4 and in_images:
        raise UserError(f"its images take {in_images:,} tokens. Raise data.max_length")
    kept = min(len(text), max(room - longest, room // 4))
    prompt = np.delete(example.prompt, text[1 : 1 + len(text) - kept], axis=0)
    remaining, keep_eos = room - kept, truncation.keep_eos

    def cut(response: Span) -> Span:
        end = _before_any_image(response, remaining - keep_eos)
        return np.delete(response, slice(end, -1 if keep_eos else None), axis=0)

    forks = tuple(
        fork._replace(tokens=fork.tokens[: _before_any_image(fork.tokens, remaining - fork.start)])
        for fork in example.forks
        if fork.start < remaining
    )
    return example._replace(
        prompt=prompt, responses=tuple(map(cut, example.responses)), forks=forks
    )


def _before_any_image(tokens: Span, end: int) -> int:
    """Returns the position `end`, moved back to the start of any image that it lies inside."""
    if not 0 <= end < len(tokens) or tokens[end, 0] >= 0:
        return end
    return max(end - int(digests_and_places(tokens[end, 0])[1]), 0)


def truncate_and_count(
    whole: Example, truncation: Truncation, counts: Counter[str]
) -> Example | None:
    """Truncates an example, and adds to `counts` what was cut or dropped.

    Returns None if the responses are identical, or if no token is left to train on.
    """
    example = truncate(whole, truncation)
    if _identical(example.responses) and not (example.forks or example.ratings):
        why = "identical" if _identical(whole.responses) else "identical once cut"
        counts[f"dropped, responses {why}"] += 1
        return None
    may_be_empty = example is not whole or 0 in map(len, example.responses)
    if may_be_empty and not truncation.keep_eos and 0 in example.response_lengths:
        counts["dropped, nothing to train once cut"] += 1
        return None
    counts["with the prompt cut"] += len(example.prompt) < len(whole.prompt)
    counts["with a response cut"] += example.longest_response < whole.longest_response
    counts["with an empty response"] += 0 in example.characters
    return example


def _encode_steps(
    record: Record, prompt: list[int], chat_format: ChatFormat, with_roles: bool
) -> Example:
    responses = [
        [step_span(chat_format, step, not index, with_roles) for index, step in enumerate(steps)]
        for steps in steps_of(record, chat_format.step_separator)
    ]
    return Example(
        span(prompt, TokenKind.PROMPT),
        tuple(map(np.concatenate, responses)),
        characters=tuple(len(content(response)) for response in record.responses),
        labels=tuple(label for _, label in record.steps),
        images=images_by_digest(record.prompt),
    )


def _joined(pieces: Pieces) -> Span:
    joined = np.empty((sum(len(piece.tokens) for piece in pieces), 2), np.int64)
    start = 0
    for tokens, is_trained in pieces:
        rows = joined[start : (start := start + len(tokens))]
        rows[:, 0], rows[:, 1] = tokens, TokenKind.RESPONSE if is_trained else TokenKind.PROMPT
    return joined


def _identical(responses: Sequence[Span]) -> bool:
    return len(responses) > 1 and all(
        np.array_equal(responses[0], response) for response in responses[1:]
    )

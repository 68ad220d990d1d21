"""Limits the length of the texts that a reward model scores, and the size of their batches."""

from collections.abc import Iterable, Iterator, Sequence

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.packing import MIN_TOKENS_SAVED, Span, shared_length
from rwkv_rlhf.text.messages import content

TOKENS = 4096  # in one forward pass
MAX_CHARACTERS = 2_000_000  # in a prompt and one response: some 500,000 tokens


def check_scorable_length(record: Record) -> None:
    """Raises UserError if the prompt plus the longest response exceeds `MAX_CHARACTERS`.

    Such a text is far too long for any model, and would take hours to score.
    """
    longest = max((len(content(response)) for response in record.responses), default=0)
    if (length := len(content(record.prompt)) + longest) > MAX_CHARACTERS:
        raise UserError(
            f"A prompt and its response have {length:,} characters, and at most {MAX_CHARACTERS:,} "
            f"are scored. Shorten or split it. The prompt starts: {content(record.prompt)[:40]!r}"
        )


def in_batches(groups: Iterable[Sequence[Span]]) -> Iterator[list[Span]]:
    """Joins consecutive groups of sequences into batches of up to `TOKENS` tokens.

    The sequences of a group share a prefix, so they stay together. A larger group is a batch alone.
    """
    waiting: list[Span] = []
    free = TOKENS
    for group in groups:
        shared = min(shared_length(group[0], sequence) for sequence in group)
        saved = shared * (len(group) - 1)
        size = sum(map(len, group)) - (saved if saved >= MIN_TOKENS_SAVED else 0)
        if size > free and waiting:
            yield waiting
            waiting, free = [], TOKENS
        waiting += group
        free -= size
    if waiting:
        yield waiting

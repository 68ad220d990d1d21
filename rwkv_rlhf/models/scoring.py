"""Reads any number of long texts in the memory of one batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import Fork, PackedBatch, Span, fork, pack
from rwkv_rlhf.text.messages import content

TOKENS = 4096  # in one batch
MAX_CHARACTERS = 2_000_000  # in a prompt and one response: some 500,000 tokens

Network = Callable[[PackedBatch, State | None], tuple[Tensor, State]]


def check_scorable_length(record: Record) -> None:
    """Raises UserError for a text that is far past any model's use, and would take hours."""
    longest = max((len(content(response)) for response in record.responses), default=0)
    if (length := len(content(record.prompt)) + longest) > MAX_CHARACTERS:
        raise UserError(
            f"A prompt and its response have {length:,} characters, and at most {MAX_CHARACTERS:,} "
            f"are scored. Shorten or split it. The prompt starts: {content(record.prompt)[:40]!r}"
        )


def last_hidden_states(
    network: Network,
    groups: Iterable[Sequence[Span]],
    device: torch.device,
    show_progress: bool = False,
) -> Iterator[Tensor]:
    """The last hidden vector of each sequence, in order, some at a time.

    Small groups share a batch. A large one is read piece by piece, and its state is carried along.
    """

    def run(batch: PackedBatch, state: State | None) -> tuple[Tensor, State]:
        if bar is not None:
            bar.update(len(batch.tokens))
        return network(batch, state)

    def together(forks: list[Fork]) -> Iterator[Tensor]:
        if forks:
            batch = pack(forks).to(device)
            yield run(batch, None)[0][batch.last[batch.stems :]]

    def carried(tokens: Span, last: Tensor, state: State | None) -> tuple[Tensor, State | None]:
        for start in range(0, len(tokens), TOKENS):
            hidden, state = run(pack([Fork(tokens[start : start + TOKENS])]).to(device), state)
            last = hidden[-1:].clone()
        return last, state

    bar = console.progress("Scoring", "tokens") if show_progress else None
    waiting: list[Fork] = []
    free = TOKENS
    for forked in map(fork, groups):
        size = len(forked.stem) + sum(map(len, forked.branches))
        if size > free:
            yield from together(waiting)
            waiting, free = [], TOKENS
        if size > TOKENS:
            stem = carried(forked.stem, torch.empty(0), None)
            yield from (carried(branch, *stem)[0] for branch in forked.branches)
        else:
            waiting.append(forked)
            free -= size
    yield from together(waiting)
    if bar is not None:
        bar.close()

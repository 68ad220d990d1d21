"""Runs a reward model over any number of long texts, within the memory of one batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import MIN_TOKENS_SAVED, Images, PackedBatch, Span, pack, shared_length
from rwkv_rlhf.text.messages import content

TOKENS = 4096  # in one batch
MAX_CHARACTERS = 2_000_000  # in a prompt and one response: some 500,000 tokens

Network = Callable[[PackedBatch, State | None], tuple[Tensor, State]]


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


def read_hidden_states(
    network: Network,
    groups: Iterable[Sequence[Span]],
    images: Images,
    device: torch.device,
    at_steps: bool = False,
    show_progress: bool = False,
) -> Iterator[Tensor]:
    """Yields the hidden state at each sequence's last token, in order, a few sequences at a time.

    With `at_steps`, it yields the hidden states of all `RESPONSE` tokens instead. Small groups of
    sequences share a batch. A group that exceeds one batch is run in chunks, with the model's state
    carried from each chunk to the next.
    """

    def run(batch: PackedBatch, state: State | None) -> tuple[Tensor, State]:
        if bar is not None:
            bar.update(len(batch.tokens))
        return network(batch, state)

    def together(sequences: list[Span]) -> Iterator[Tensor]:
        if sequences:
            batch = pack(sequences, images).to(device)
            yield run(batch, None)[0][batch.loss_positions if at_steps else batch.ends]

    def carried(tokens: Span, read: list[Tensor], state: State) -> tuple[list[Tensor], State]:
        for start in range(0, len(tokens), TOKENS):
            batch = pack([tokens[start : start + TOKENS]], images).to(device)
            hidden, state = run(batch, state)
            read = [*read, hidden[batch.loss_positions]] if at_steps else [hidden[batch.ends]]
        return read, state

    bar = console.progress("Scoring", "tokens") if show_progress else None
    waiting: list[Span] = []
    free = TOKENS
    for group in groups:
        shared = min(shared_length(group[0], sequence) for sequence in group)
        saved = shared * (len(group) - 1)
        size = sum(map(len, group)) - (saved if saved >= MIN_TOKENS_SAVED else 0)
        if size > free:
            yield from together(waiting)
            waiting, free = [], TOKENS
        if size > TOKENS:
            stem = carried(group[0][:shared], [], None)
            yield from (torch.cat(carried(sequence[shared:], *stem)[0]) for sequence in group)
        else:
            waiting += group
            free -= size
    yield from together(waiting)
    if bar is not None:
        bar.close()

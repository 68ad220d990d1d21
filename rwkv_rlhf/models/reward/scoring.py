"""Runs a reward model over many texts, in batches and passes of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.packing import MIN_TOKENS_SAVED, Images, Span, pack, shared_length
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


def run_in_batches(
    head_outputs: Callable[..., Tensor],
    groups: Iterable[Sequence[Span]],
    images: Images,
    at_steps: bool = False,
    show_progress: bool = False,
) -> tuple[list[Tensor], list[int]]:
    """Returns each batch's `head_outputs` on the CPU, and the number of rows for each sequence.

    A sequence is read at its last token or, with `at_steps`, at the end of each of its steps.
    """
    counts, outputs = list[int](), list[Tensor]()
    bar = console.progress("Scoring", "tokens") if show_progress else None
    for sequences in in_batches(groups):
        counts += (int(sequence[:, 1].sum()) if at_steps else 1 for sequence in sequences)
        batch, count = pack(sequences, images), int if bar is None else bar.update
        positions = batch.loss_positions if at_steps else batch.ends
        outputs.append(head_outputs(batch, positions, Chunking(TOKENS), count).cpu())
    if bar is not None:
        bar.close()
    return outputs, counts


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

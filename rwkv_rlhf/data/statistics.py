"""Computes the statistics of a data set that `rwkv-rlhf data` reports."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rwkv_rlhf.data.record import Record, comparisons
from rwkv_rlhf.data.tokenized.examples import (
    Example,
    Truncation,
    count_earlier_reasoning,
    encode,
    truncate,
    truncate_and_count,
)
from rwkv_rlhf.data.tokenized.split import split_keys, text_key, token_keys
from rwkv_rlhf.text import ChatFormat


def longer_wins(example: Example) -> float | None:
    """Returns the share of an example's comparisons that the longer response wins.

    Lengths are in characters, and equal lengths count as half a win. Ties are left out, and the
    result is None if there are only ties.
    """
    lengths = example.characters
    strict = [(lengths[i], lengths[j]) for i, j, chance in example.comparisons() if chance > 0.5]
    return sum((a > b) + (a == b) / 2 for a, b in strict) / len(strict) if strict else None


def length_baseline(longer_win_rate: float) -> float:
    """Returns the accuracy of the better of the two rules that look only at length."""
    return max(longer_win_rate, 1 - longer_win_rate)


def length_rule(longer_win_rate: float) -> str:
    """Names the better of two trivial baselines: the longer response wins, or the shorter one.

    `longer_win_rate` is the share of preference pairs in which the longer response is chosen.
    """
    return f"the {'longer' if longer_win_rate >= 0.5 else 'shorter'} response wins"


@dataclass
class DataStatistics:
    """A data set's token lengths, and its counts of ties, duplicates and other problems."""

    first: Example | None = None
    lengths: dict[str, list[int]] = field(default_factory=dict)  # in tokens, before cutting
    cut: Counter[str] = field(default_factory=Counter)
    records: int = 0
    ties: int = 0
    duplicates: int = 0  # records that repeat an earlier one
    contradictions: int = 0  # pairs that an earlier record has the other way round
    overlap: int = 0  # validation records whose prompt is in the training data too
    longer: list[float] = field(default_factory=list)


def compute_statistics(
    records: Iterable[Record],
    val: Iterable[Record],
    chat_format: ChatFormat,
    truncation: Truncation,
) -> DataStatistics:
    """Tokenises the records and returns the statistics that `rwkv-rlhf data` reports.

    `val` is only used to count the validation records whose prompt is among `records` too.
    """
    found = DataStatistics(
        lengths={"Prompt": [], "Response": [], "Prompt and longest response": []}
    )
    prompts, responses, together = found.lengths.values()
    seen, preferred, keys = set[int](), set[int](), set[int]()
    for record in records:
        whole = encode(record, chat_format, truncation.for_reward)
        kept = truncate_and_count(whole, truncation, found.cut)
        count_earlier_reasoning(record, chat_format, found.cut)
        found.first, found.records = found.first or kept, found.records + 1
        prompts.append(len(whole.prompt))
        responses += map(len, whole.responses)
        together.append(len(whole.prompt) + whole.longest_response)

        prompt, *sides = map(text_key, (record.prompt, *record.responses))
        found.duplicates += (key := hash((prompt, *sides))) in seen
        seen.add(key)
        for i, j, chance in comparisons(len(sides), record.ranks, record.probability):
            found.ties += chance == 0.5
            if chance > 0.5 and sides[i] != sides[j]:
                found.contradictions += hash((prompt, sides[j], sides[i])) in preferred
                preferred.add(hash((prompt, sides[i], sides[j])))
        keys.update(split_keys(record), token_keys(record, whole, kept or whole))
        if (rate := longer_wins(whole)) is not None:
            found.longer.append(rate)
    for record in val:
        whole = encode(record, chat_format, truncation.for_reward)
        own = split_keys(record) + token_keys(record, whole, truncate(whole, truncation))
        found.overlap += not keys.isdisjoint(own)
    return found

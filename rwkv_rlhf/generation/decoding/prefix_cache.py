"""The states of prefixes that were read lately, for system prompts and chat turns that recur."""

from bisect import bisect
from collections.abc import Callable

import numpy as np

from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import Span, shared_length

MAX_ENTRIES, MAX_BYTES = 64, 2**29


class PrefixCache:
    """The least recently used go first."""

    def __init__(self, count_bytes: Callable[[State], int]) -> None:
        self._count_bytes = count_bytes
        self._entries: dict[bytes, tuple[Prefix, int]] = {}  # with its bytes, the oldest first

    def find(self, tokens: Span) -> tuple[Prefix | None, int]:
        """The longest prefix of the tokens that is here, and its length."""
        key = max(filter(tokens.tobytes().startswith, self._entries), key=len, default=None)
        return (None, 0) if key is None else (self._entries[key][0], len(_as_span(key)))

    def longest_overlap(self, tokens: Span) -> int:
        """The most tokens that they share with any entry. There may be no state at that point."""
        keys = sorted(self._entries)
        place = bisect(keys, tokens.tobytes())
        neighbours = map(_as_span, keys[max(place - 1, 0) : place + 1])
        return max((shared_length(tokens, other) for other in neighbours), default=0)

    def add(self, tokens: Span, prefix: Prefix) -> None:
        """Or marks it as used."""
        key = tokens.tobytes()
        self._entries.pop(key, None)
        self._entries[key] = prefix, self._count_bytes(prefix.state) + len(key)
        while len(self._entries) > MAX_ENTRIES or self._total_bytes() > MAX_BYTES:
            del self._entries[next(iter(self._entries))]

    def clear(self) -> None:
        """For when the weights change."""
        self._entries.clear()

    def _total_bytes(self) -> int:
        return sum(size for _, size in self._entries.values())


def _as_span(key: bytes) -> Span:
    return np.frombuffer(key, np.int64).reshape(-1, 2)

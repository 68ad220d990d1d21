"""Caches the model's states after recent prefixes, such as system prompts and earlier turns."""

from bisect import bisect
from collections.abc import Callable

import numpy as np

from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import Span, shared_length

MAX_ENTRIES, MAX_BYTES = 64, 2**29


class PrefixCache:
    """An LRU cache from token prefixes to model states, bounded in entries and in bytes."""

    def __init__(self, count_bytes: Callable[[State], int]) -> None:
        self._count_bytes = count_bytes
        self._entries: dict[bytes, tuple[Prefix, int]] = {}  # (prefix, its size), oldest first

    def find(self, tokens: Span) -> tuple[Prefix | None, int]:
        """Returns the state and length of the longest cached prefix of `tokens`, or (None, 0)."""
        key = max(filter(tokens.tobytes().startswith, self._entries), key=len, default=None)
        return (None, 0) if key is None else (self._entries[key][0], len(_as_span(key)))

    def longest_overlap(self, tokens: Span) -> int:
        """Returns the length of the longest common prefix of `tokens` and any cached entry.

        The cache may hold no state at that position.
        """
        keys = sorted(self._entries)
        place = bisect(keys, tokens.tobytes())
        neighbours = map(_as_span, keys[max(place - 1, 0) : place + 1])
        return max((shared_length(tokens, other) for other in neighbours), default=0)

    def add(self, tokens: Span, prefix: Prefix) -> None:
        """Caches the state after `tokens` as the newest entry, evicting the oldest if needed."""
        key = tokens.tobytes()
        self._entries.pop(key, None)
        self._entries[key] = prefix, self._count_bytes(prefix.state) + len(key)
        while len(self._entries) > MAX_ENTRIES or self._total_bytes() > MAX_BYTES:
            del self._entries[next(iter(self._entries))]

    def clear(self) -> None:
        """Empties the cache, whose states become invalid when the weights change."""
        self._entries.clear()

    def _total_bytes(self) -> int:
        return sum(size for _, size in self._entries.values())


def _as_span(key: bytes) -> Span:
    return np.frombuffer(key, np.int64).reshape(-1, 2)

"""The states of the sequences that are being decoded, one in each slot."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from rwkv_rlhf.models import RWKV, Backbone, State
from rwkv_rlhf.models.hf.attention import Cache, concat_caches, empty_cache, select_rows
from rwkv_rlhf.models.rwkv.layers import LayerState
from rwkv_rlhf.packing import pack_rows, pack_slots


class StatePool(ABC):
    """Holds one model state per decoding slot, and hides the state's format from the engine."""

    is_static: bool  # whether a step has fixed shapes and buffers, and can leave a slot idle

    def __init__(self, model: Backbone, slots: int) -> None:
        self.model, self.slots = model, slots

    @abstractmethod
    def load(self, slots: Sequence[int], states: Sequence[State]) -> None:
        """Starts a sequence in each of the decoding slots, by copying `states[i]` to `slots[i]`."""

    @abstractmethod
    def save(self, slot: int) -> State:
        """Returns a copy of the state in a slot."""

    @abstractmethod
    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies the states in slots `sources` to slots `targets`. The two must not overlap."""

    @abstractmethod
    def decode(self, tokens: Tensor, active: Tensor) -> Tensor:
        """Feeds one token to each of the first slots, and returns hidden states, [rows, width].

        `tokens` and `active` have shape [rows]. A static pool leaves the states of inactive slots
        unchanged.
        """

    @abstractmethod
    def count_bytes(self, state: State) -> int:
        """Returns the bytes of memory that a state occupies."""


class RecurrentPool(StatePool):
    """The pool of RWKV's fixed-size recurrent states.

    Each state is one `LayerState` whose tensors are stacked along a leading layer axis, which makes
    copying fast.
    """

    is_static = True
    _buffers: LayerState | None = None  # [layers, slots, ...], in the dtypes of the first state

    def load(self, slots: Sequence[int], states: Sequence[State]) -> None:
        self._buffers = self._buffers or LayerState._make(
            like.new_zeros(len(like), self.slots, *like.shape[1:]) for like in states[0]
        )
        for slot, state in zip(slots, states, strict=True):
            for target, source in zip(self._view(slot), state, strict=True):
                target.copy_(source)

    def save(self, slot: int) -> State:
        return LayerState._make(tensor.clone() for tensor in self._view(slot))

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.load(targets, list(map(self._view, sources)))

    def decode(self, tokens: Tensor, active: Tensor) -> Tensor:
        rows = self._view(slice(len(tokens)))
        state = [LayerState._make(layer) for layer in zip(*rows, strict=True)]
        return self.model.hidden_states(pack_slots(tokens, active), state)[0]

    def count_bytes(self, state: State) -> int:
        return sum(tensor.nbytes for tensor in state)

    def _view(self, slots: int | slice) -> list[Tensor]:
        assert self._buffers
        return [buffer[:, slots] for buffer in self._buffers]


class AttentionPool(StatePool):
    """The pool of a transformer's key-value caches.

    Sequences that fork from one prefix share its keys and values. A finished sequence's entries are
    freed the next time a slot is loaded or moved.
    """

    is_static = False

    def __init__(self, model: Backbone, slots: int) -> None:
        super().__init__(model, slots)
        self._cache = empty_cache(0)  # a row for each of the first slots

    def load(self, slots: Sequence[int], states: Sequence[State]) -> None:
        known = len(self._cache.lengths)
        self._cache = concat_caches([self._cache, *states])
        self._take(range(known, known + len(slots)), slots, max(known, max(slots) + 1))

    def save(self, slot: int) -> State:
        return select_rows(self._cache, [slot])

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._take(sources, targets, len(self._cache.lengths))

    def decode(self, tokens: Tensor, active: Tensor) -> Tensor:
        pools, places, lengths = self._cache
        running = Cache(pools, places[: len(tokens)], lengths[: len(tokens)])
        hidden, self._cache = self.model.hidden_states(pack_rows(tokens[:, None]), running)
        return hidden

    def count_bytes(self, state: State) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in state.pools.values())

    def _take(self, sources: Sequence[int], targets: Sequence[int], rows: int) -> None:
        source_of = dict(zip(targets, sources, strict=True))
        self._cache = select_rows(self._cache, [source_of.get(row, row) for row in range(rows)])


def build_state_pool(model: Backbone, slots: int) -> StatePool:
    """Returns a `RecurrentPool` for an RWKV model, or an `AttentionPool` for a transformer."""
    return (RecurrentPool if isinstance(model, RWKV) else AttentionPool)(model, slots)

"""The decoding step, on buffers that are allocated once.

Each slot holds one sequence's model state, last hidden vector and sampling settings. A step samples
a token from that vector, and feeds the token to the model. At a stop token or its length limit, a
slot becomes idle on the device, so the device never has to wait for the host.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.generation.decoding.sampling import (
    Features,
    SlotSettings,
    count_tokens,
    keep_likeliest,
    sample_token,
    settings_table,
)
from rwkv_rlhf.generation.decoding.state_pool import StatePool
from rwkv_rlhf.options.generation import InferenceSamplingOptions

Results = tuple[list[list[int]], list[list[float]]]  # tokens and log-probabilities, [rows][steps]


class SlotStart(NamedTuple):
    """All that a slot needs to start decoding a sequence."""

    prefix: Prefix
    max_tokens: int
    options: InferenceSamplingOptions
    stop_tokens: Collection[int] = ()
    sampled: Sequence[int] = ()  # the sequence's earlier sampled tokens, for the penalties


class Decoder:
    """Samples one token per step for each sequence in a fixed set of slots.

    `step` touches only the weights and preallocated buffers, so that a CUDA graph can replay it.
    """

    def __init__(self, pool: StatePool, max_steps: int) -> None:
        """Allocates the buffers, for at most `max_steps` steps between `begin` and `fetch`."""
        self.pool, self.keep_likeliest = pool, keep_likeliest
        shape, slots, device = pool.model.architecture, pool.slots, pool.model.device
        self.hidden = torch.zeros(slots, shape.width, device=device)
        self._settings = self._send(settings_table([InferenceSamplingOptions()] * slots))
        self._remaining = torch.zeros(slots, dtype=torch.int64, device=device)
        self._is_stop = torch.zeros(slots, shape.vocab_size, dtype=torch.bool, device=device)
        self._uniforms = torch.zeros(max_steps, slots, device=device)
        # Tokens and log-probabilities together, so that one copy fetches both.
        self._outputs = torch.zeros(max_steps, slots, 2, device=device)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._of_each_slot = [self.hidden, self._settings, self._remaining, self._is_stop]

    def load(self, slots: Sequence[int], starts: Sequence[SlotStart]) -> None:
        """Starts a sequence in each of the slots."""
        self.pool.load(slots, [start.prefix.state for start in starts])
        vocab_size, stops = self._is_stop.shape[1], list[int]()
        for slot, start in zip(slots, starts, strict=True):
            self.hidden[slot].copy_(start.prefix.hidden)
            stops += [slot * vocab_size + token for token in start.stop_tokens]
            if start.options.has_penalties:
                counts = count_tokens(start.sampled, vocab_size, start.options.penalty_decay)
                self._counts[slot].copy_(self._send(counts))
        rows = self._send_integers(slots)
        self._settings.index_copy_(0, rows, self._send(settings_table([x.options for x in starts])))
        self._remaining.index_copy_(0, rows, self._send_integers([x.max_tokens for x in starts]))
        self._is_stop.index_fill_(0, rows, False)
        self._is_stop.view(-1).index_fill_(0, self._send_integers(stops), True)

    def save(self, slot: int) -> Prefix:
        """Returns a copy of the slot's state and hidden vector, from which decoding can resume."""
        return Prefix(self.pool.save(slot), self.hidden[slot].clone())

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Moves the sequences in slots `sources` to slots `targets`. The two must not overlap."""
        self.pool.move(sources, targets)
        read, written = self._send_integers(sources), self._send_integers(targets)
        for buffer in self._of_each_slot:
            buffer.index_copy_(0, written, buffer.index_select(0, read))

    def begin(self, uniforms: NDArray[np.float32]) -> None:
        """Prepares the first few slots for the next few steps, and makes the other slots idle.

        `uniforms` holds uniform random numbers in [0, 1), of shape [steps, rows].
        """
        steps, rows = uniforms.shape
        self._uniforms[:steps, :rows].copy_(self._send(torch.from_numpy(uniforms)))
        self._remaining[rows:].zero_()
        self._step.zero_()

    def step(self, rows: int, features: Features) -> None:
        """Samples one token for each of the first `rows` slots, and feeds it to the model."""
        head, hidden, remaining = self.pool.model.head, self.hidden[:rows], self._remaining[:rows]
        tokens, log_probs = sample_token(
            head(hidden.to(head.weight.dtype)),
            self._uniforms.index_select(0, self._step)[0, :rows],
            SlotSettings.from_table(self._settings[:rows]),
            features,
            self._counts[:rows] if features.penalties else None,
            self.keep_likeliest,
        )
        outputs = torch.stack([tokens.float(), log_probs], 1)
        self._outputs[:, :rows].index_copy_(0, self._step, outputs[None])
        active = remaining > 0
        hidden.copy_(torch.where(active[:, None], self.pool.decode(tokens, active), hidden))
        remaining.sub_(1).masked_fill_(self._is_stop[:rows].gather(1, tokens[:, None])[:, 0], 0)
        self._step.add_(1)

    def fetch(self, steps: int, rows: int) -> Callable[[], Results]:
        """Starts to copy the results since `begin` to the host, and returns a function to get them.

        That function waits for these steps alone, and not for any that were launched after them.
        """
        device, runtime = self.hidden.device, torch.get_device_module(self.hidden.device)
        on_host = torch.empty(self._outputs.shape, device="cpu", pin_memory=self.hidden.is_cuda)
        on_host.copy_(self._outputs, non_blocking=True)
        (copied := runtime.Event()).record(runtime.current_stream(device))

        def results() -> Results:
            copied.synchronize()
            tokens, log_probs = on_host[:steps, :rows].permute(2, 1, 0)
            return tokens.long().tolist(), log_probs.tolist()

        return results

    @cached_property
    def _counts(self) -> Tensor:
        """Each slot's decayed token counts, [slots, vocab], allocated once there are penalties."""
        self._of_each_slot.append(counts := self.hidden.new_zeros(self._is_stop.shape))
        return counts

    def _send(self, tensor: Tensor) -> Tensor:
        """Copies a host tensor to the device. Unless it is pinned, that may wait for the device."""
        pinned = tensor.pin_memory() if self.hidden.is_cuda else tensor
        return pinned.to(self.hidden.device, non_blocking=True)

    def _send_integers(self, values: Sequence[int]) -> Tensor:
        return self._send(torch.tensor(values, dtype=torch.int64, device="cpu"))

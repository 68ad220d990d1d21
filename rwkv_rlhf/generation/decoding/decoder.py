"""The decoding step, on buffers that are allocated once.

Each slot holds one sequence's model state and last hidden vector. A step samples a token from that
vector, and feeds the token to the model. At a stop token or its length limit, a slot becomes idle
on the device, so the host only needs to synchronise every few steps.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.generation.decoding.sampling import count_tokens, sample_token
from rwkv_rlhf.generation.decoding.state_pool import StatePool
from rwkv_rlhf.options.generation import InferenceSamplingOptions


class Decoder:
    """Samples one token per step for each sequence in a fixed set of slots.

    `step` touches only the weights and preallocated buffers, so that a CUDA graph can replay it.
    """

    def __init__(self, pool: StatePool, max_steps: int) -> None:
        """Allocates the buffers, for at most `max_steps` steps between `begin` and `results`."""
        self.pool, self.options = pool, InferenceSamplingOptions()
        shape, slots, device = pool.model.architecture, pool.slots, pool.model.device
        self.hidden = torch.zeros(slots, shape.width, device=device)
        self._remaining = torch.zeros(slots, dtype=torch.int64, device=device)
        self._is_stop = torch.zeros(shape.vocab_size, dtype=torch.bool, device=device)
        self._uniforms = torch.zeros(max_steps, slots, device=device)
        # Tokens and log-probabilities together, so that one copy fetches both.
        self._outputs = torch.zeros(max_steps, slots, 2, device=device)
        self._step = torch.zeros(1, dtype=torch.int64, device=device)
        self._counts: Tensor | None = None  # [slots, vocab], once there are penalties

    def configure(self, options: InferenceSamplingOptions, stop_tokens: Collection[int]) -> None:
        """Sets the sampling options and the stop tokens for the following steps."""
        self.options = options
        is_stop = torch.zeros(len(self._is_stop), dtype=torch.bool, device="cpu")
        is_stop[list(stop_tokens)] = True
        self._is_stop.copy_(is_stop, non_blocking=True)
        if options.has_penalties and self._counts is None:
            self._counts = self.hidden.new_zeros(len(self.hidden), len(is_stop))

    def load(
        self, slots: Sequence[int], prefixes: Sequence[Prefix], sampled: Sequence[Sequence[int]]
    ) -> None:
        """Starts a sequence in each of the slots, from the matching prefix.

        `sampled` holds each sequence's earlier sampled tokens, for the presence and frequency
        penalties.
        """
        self.pool.load(slots, [prefix.state for prefix in prefixes])
        for slot, prefix, tokens in zip(slots, prefixes, sampled, strict=True):
            self.hidden[slot].copy_(prefix.hidden)
            if (counts := self._counts_in_use) is not None:
                own = count_tokens(tokens, counts.shape[1], self.options.penalty_decay)
                counts[slot].copy_(own, non_blocking=True)

    def save(self, slot: int) -> Prefix:
        """Returns a copy of the slot's state and hidden vector, from which decoding can resume."""
        return Prefix(self.pool.save(slot), self.hidden[slot].clone())

    def move(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Moves the sequences in slots `sources` to slots `targets`. The two must not overlap."""
        self.pool.move(sources, targets)
        for source, target in zip(sources, targets, strict=True):
            self.hidden[target].copy_(self.hidden[source])
            if (counts := self._counts_in_use) is not None:
                counts[target].copy_(counts[source])

    def begin(self, remaining: Sequence[int], uniforms: NDArray[np.float32]) -> None:
        """Prepares the first `len(remaining)` slots for the next few steps.

        `remaining` is the most tokens that each slot may still generate. `uniforms` holds uniform
        random numbers in [0, 1), of shape [steps, rows].
        """
        steps, rows = uniforms.shape
        padded = torch.tensor([*remaining, *[0] * (self.pool.slots - rows)], device="cpu")
        self._remaining.copy_(padded, non_blocking=True)
        self._uniforms[:steps, :rows].copy_(torch.from_numpy(uniforms), non_blocking=True)
        self._step.zero_()

    def step(self, rows: int) -> None:
        """Samples one token for each of the first `rows` slots, and feeds it to the model."""
        head, counts = self.pool.model.head, self._counts_in_use
        hidden, remaining = self.hidden[:rows], self._remaining[:rows]
        logits = head(hidden.to(head.weight.dtype))
        uniforms = self._uniforms.index_select(0, self._step)[0, :rows]
        tokens, log_probs = sample_token(
            logits, uniforms, self.options, None if counts is None else counts[:rows]
        )
        outputs = torch.stack([tokens.float(), log_probs], 1)
        self._outputs[:, :rows].index_copy_(0, self._step, outputs[None])
        active = remaining > 0
        hidden.copy_(torch.where(active[:, None], self.pool.decode(tokens, active), hidden))
        remaining.sub_(1).masked_fill_(self._is_stop[tokens], 0)
        self._step.add_(1)

    def results(self, steps: int, rows: int) -> tuple[list[list[int]], list[list[float]]]:
        """Returns each slot's tokens and log-probabilities since `begin`, as [rows][steps] lists.

        This synchronises with the device.
        """
        tokens, log_probs = self._outputs[:steps, :rows].cpu().permute(2, 1, 0)
        return tokens.long().tolist(), log_probs.tolist()

    @property
    def _counts_in_use(self) -> Tensor | None:
        return self._counts if self.options.has_penalties else None

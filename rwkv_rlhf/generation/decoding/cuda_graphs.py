"""Compiles the decoding step, and records it as a CUDA graph for a few batch sizes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import first_line
from rwkv_rlhf.generation.decoding.decoder import Decoder, SlotStart
from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.generation.decoding.sampling import ALL_FEATURES, Features, keep_likeliest
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.packing import pack_rows

Step = Callable[[], None]


class StepGraphs:
    """Holds CUDA graphs of the decoding step, one for each of a few batch sizes.

    Each graph is checked against the eager step. If any graph fails, all decoding runs in eager
    mode from then on.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.has_failed = decoder, False
        self._replays: dict[int, Step] = {}  # by rows, in rising order
        self._features = Features()
        self._recorded_for: object = None

    def prepare(self, temperature_only: bool) -> None:
        """Records the graphs, unless those that exist still serve.

        They serve any mix of sampling settings. With `temperature_only`, as in training, they may
        leave out the filters and penalties. Recording overwrites the slots, so none may be in use.
        """
        if not temperature_only:
            self._features = ALL_FEATURES
        addresses = [weight.data_ptr() for weight in self.decoder.pool.model.parameters()]
        baked_in = (self._features, addresses)
        if self.has_failed or baked_in == self._recorded_for:
            return
        if self._recorded_for is None:
            console.info("Compiling the decoding step. The first time, that can take a minute.")
        self._replays, self._recorded_for = {}, None
        try:
            self._replays = self._record_all()
        except Exception as error:  # the compiler and CUDA raise many kinds of error
            self.has_failed = True
            warnings.warn(
                "The decoding step runs in eager mode, which is slower, since its CUDA graph "
                f"failed: {first_line(getattr(error, 'inner_exception', error))}. "
                "--generation.cuda_graphs false skips the attempt.",
                stacklevel=2,
            )
        self._recorded_for = baked_in

    def find(self, rows: int) -> tuple[int, Step] | None:
        """Returns (batch size, replay function) of the smallest graph that fits `rows`, or None."""
        return next(
            ((size, replay) for size, replay in self._replays.items() if size >= rows), None
        )

    def _record_all(self) -> dict[int, Step]:
        decoder, model, slots = self.decoder, self.decoder.pool.model, self.decoder.pool.slots
        hidden, final = model.hidden_states(pack_rows(torch.arange(4, device=model.device)[None]))
        (state,) = model.split_state(final, [0])
        outcome = partial(self._outcome, Prefix(state, hidden[-1]))
        # Fused kernels round less often than eager ones do.
        tolerance = 0.01 if state.att_shift.dtype == torch.float32 else 0.1
        record, replays = graph_recorder(model.device), {}
        # The smaller graphs reuse the memory of the largest.
        for rows in reversed(graph_sizes(slots)):
            step = partial(decoder.step, rows, self._features)
            expected = outcome(step, rows)
            with compiled_step(decoder):
                outcome(step, rows)  # this call triggers compilation
                replays[rows] = record(step)
            for found, exact in zip(outcome(replays[rows], rows), expected, strict=True):
                error = (found - exact).norm() / exact.norm()
                if exact.any() and not error <= tolerance:
                    raise RuntimeError(f"it differs from the eager step by {error:.1e}")
        return dict(sorted(replays.items()))

    def _outcome(self, start: Prefix, step: Step, rows: int) -> list[Tensor]:
        """Runs one step from `start`, and returns the hidden vectors and the last slot's state.

        Each slot gets a different random number, so that the slots sample different tokens. Every
        other slot uses the filters.
        """
        mixed = [InferenceSamplingOptions(temperature=1)]
        mixed.append(InferenceSamplingOptions(temperature=1, top_k=8, top_p=0.9))
        self.decoder.load(range(rows), [SlotStart(start, 1, mixed[x % 2]) for x in range(rows)])
        self.decoder.begin(np.linspace(0.1, 0.9, rows, dtype=np.float32)[None])
        step()
        last = self.decoder.save(rows - 1)
        return [tensor.float().clone() for tensor in (self.decoder.hidden[:rows], *last.state)]


def graph_sizes(slots: int) -> list[int]:
    """Returns the batch sizes to record: the powers of two below `slots`, and `slots` itself."""
    return sorted({slots, *(2**power for power in range(slots.bit_length()))})


@contextmanager
def compiled_step(decoder: Decoder) -> Iterator[None]:
    """Compiles each block's `forward`, and the top-k and top-p filter, within this context.

    It is used only while a graph is recorded, because compiling for prefill would cost more time
    than it saves.
    """
    model = decoder.pool.model
    before = [vars(block).get("forward") for block in model.blocks]
    try:
        decoder.keep_likeliest = torch.compile(keep_likeliest, dynamic=True, fullgraph=True)
        for block in model.blocks:
            compiled = torch.compile(type(block).forward, dynamic=True, fullgraph=True)
            block.forward = partial(compiled, block)
        with compat.dynamic_compile_settings():
            yield
    finally:
        decoder.keep_likeliest = keep_likeliest
        for block, forward in zip(model.blocks, before, strict=True):
            vars(block).pop("forward", None)
            if forward:
                block.forward = forward


def graph_recorder(device: torch.device) -> Callable[[Step], Step]:
    """Returns a function that records a step as a CUDA graph and returns the graph's `replay`.

    Recording does not run the step. All graphs from one recorder share a memory pool.
    """
    with torch.cuda.device(device):
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        # In the default mode, NCCL's watchdog thread would break the recording.
        recording = torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local")
        with torch.cuda.device(device), recording:
            step()
        return graph.replay

    return record

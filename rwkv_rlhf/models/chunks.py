"""Runs a model on a batch of any size, one chunk at a time, and keeps its gradient exact.

1. The chunks run in order without gradients, and each passes its final states on to the next. Only
   the small outputs, such as log-probabilities or rewards, and each chunk's entry states are kept.
   The last chunk runs with gradients, so that it need not run twice.
2. The method computes its loss on the outputs of all chunks, and that loss is backpropagated. This
   gives the gradients of all outputs, and of the last chunk's entry states.
3. Each earlier chunk runs again with gradients, in reverse order. The gradients of its outputs and
   of its final states are backpropagated together, which gives those of its entry states.

Each backward pass is a micro-batch of its own to DDP, FSDP and DeepSpeed, so none of them sees a
parameter's gradient twice in one pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from rwkv_rlhf.distributed.collectives import max_over_ranks
from rwkv_rlhf.models.base import Backbone, Chunking, State
from rwkv_rlhf.packing import Chunk, PackedBatch, TokenKind, cut, pack, span

Rows = Tensor | slice
Outputs = tuple[Tensor, ...]
Pass = Callable[[PackedBatch, State | None, Tensor, Rows], tuple[Outputs, State]]
"""Runs a model once: `(batch, initial state, positions, rows) -> (outputs, final state)`.

Each output has one row for each of the `positions` in `batch`. `rows` says which of the whole
batch's positions these are, so that the function can index targets or temperatures with it.
"""

_HOST = torch.device("cpu")
_recording: ContextVar["list[_ChunkedRun] | None"] = ContextVar("recording", default=None)
is_extra_pass = ContextVar("is_extra_pass", default=False)
"""True during a pass that only cutting makes necessary, which throughput figures do not count."""


def run_in_chunks(
    model: Backbone,
    run_pass: Pass,
    batch: PackedBatch,
    positions: Tensor,
    chunking: Chunking | None = None,
) -> Outputs:
    """Returns the outputs of `run_pass` at the batch's `positions`, as one pass would give them.

    No pass holds more than `chunking.max_tokens` tokens, by default those of the model. If
    gradients are enabled outside `recording_chunks`, the caller owns the backward pass, and so the
    batch is not cut.
    """
    chunking, recorded = chunking or model.chunking, _recording.get()
    if torch.is_grad_enabled() and recorded is None:
        chunking = Chunking()
    own = -(-len(batch.tokens) // (chunking.max_tokens or len(batch.tokens)))
    passes = max_over_ranks(own, model.device) if chunking.in_lockstep else own
    run = _ChunkedRun(model, run_pass, idle_passes=passes - own)
    if torch.is_grad_enabled() and recorded is not None:
        recorded.append(run)
    with _extra_passes():
        for _ in range(run.idle_passes):
            run.idle()
    if passes == 1:
        positions = positions.to(model.device, non_blocking=True)
        return run_pass(batch.to(model.device), None, positions, slice(None))[0]
    assert chunking.max_tokens
    return run.forward(cut(batch, chunking.max_tokens), positions.cpu())


@contextmanager
def recording_chunks() -> Iterator[list[Callable[[], Tensor]]]:
    """Lets `run_in_chunks` cut batches although gradients are enabled.

    On exit, the yielded list holds a function for each backward pass that must follow the loss's
    own. Call them in order, and backpropagate each result before the next call. How a result is
    scaled makes no difference, as the gradients that it passes on carry the loss's scale already.
    """
    runs: list[_ChunkedRun] = []
    remaining: list[Callable[[], Tensor]] = []
    token = _recording.set(runs)
    try:
        yield remaining
    finally:
        _recording.reset(token)

    # Every pass covers all the models, so that each pass gives gradients to the same parameters.
    def replay_all() -> Tensor:
        return torch.stack([run.replay_next() for run in runs]).sum()

    remaining += [replay_all] * max((len(run.pending) + run.idle_passes for run in runs), default=0)


@dataclass
class _Step:
    """One chunk of a run, with what it needs to run again."""

    chunk: Chunk
    positions: Tensor  # in the chunk
    rows: Tensor  # of those positions, among the whole batch's
    entry: dict[int, State] = field(default_factory=dict)  # by source segment, on the host
    outputs: Outputs = ()  # leaves, in which the loss's backward pass puts their gradients


@dataclass
class _ChunkedRun:
    """One model's run on one batch. States and their gradients are keyed by segment."""

    model: Backbone
    run_pass: Pass
    idle_passes: int  # how many more chunks another rank has
    pending: list[_Step] = field(default_factory=list)  # the chunks that must run again
    entry_leaves: dict[int, State] = field(default_factory=dict)  # of the newest pass with a graph
    state_gradients: dict[int, list[Tensor]] = field(default_factory=dict)  # on the host

    def forward(self, chunks: Sequence[Chunk], positions: Tensor) -> Outputs:
        """Runs all chunks in order, and returns the outputs in the order of `positions`."""
        ordered, order = positions.sort(stable=True)
        starts = torch.tensor([chunk.start for chunk in chunks])
        splits = torch.searchsorted(ordered, starts).tolist()[1:]
        steps = [
            _Step(chunk, own - chunk.start, rows)
            for chunk, own, rows in zip(
                chunks, ordered.tensor_split(splits), order.tensor_split(splits), strict=True
            )
        ]
        last_use = {source: at for at, chunk in enumerate(chunks) for source in chunk.sources}
        is_training, parts, states = torch.is_grad_enabled(), [], dict[int, State]()
        for at, step in enumerate(steps):
            entry = {source: states[source] for source in step.chunk.sources if source in states}
            if is_training and step is steps[-1]:
                parts.append(self._run(step, self._as_leaves(entry))[0])
                break
            with _extra_passes() if is_training else torch.no_grad():
                outputs, final = self._run(step, _moved(entry, self.model.device))
                needed = [x for x in step.chunk.segments if last_use.get(x, 0) > at]
                finals = self._states_of(needed, step.chunk, final)
            states = {x: state for x, state in states.items() if last_use[x] > at}
            states |= _moved(finals, _HOST) if self.model.has_fixed_state else finals
            del final, finals
            if is_training:
                step.entry, step.outputs = entry, tuple(x.requires_grad_() for x in outputs)
                self.pending.append(step)
            parts.append(outputs)
        inverse = order.argsort()
        return tuple(
            (joined := torch.cat(own))[inverse.to(joined.device)]
            for own in zip(*parts, strict=True)
        )

    def replay_next(self) -> Tensor:
        """Runs the last pending chunk again, and returns a scalar to backpropagate from."""
        self._collect_state_gradients()
        if not self.pending:
            outputs, final = self.idle()
            return _with_gradients(outputs, list(map(torch.zeros_like, outputs)), final)
        step = self.pending.pop()
        outputs, final = self._run(step, self._as_leaves(step.entry))
        tensors, gradients = list(outputs), [leaf.grad for leaf in step.outputs]
        continued = [x for x in step.chunk.segments if x in self.state_gradients]
        for segment, state in self._states_of(continued, step.chunk, final).items():
            tensors += state
            gradients += _moved(self.state_gradients.pop(segment), self.model.device)
        return _with_gradients(tensors, gradients, final)

    def idle(self) -> tuple[Outputs, State]:
        """Runs the model on a dummy batch, to take part in the collectives of other ranks."""
        (chunk,) = cut(pack([span([0, 0], TokenKind.PROMPT)]), 2)
        nothing = chunk.batch.tokens[:0]
        return self._run(_Step(chunk, nothing, nothing), {})

    def _run(self, step: _Step, entry: dict[int, State]) -> tuple[Outputs, State]:
        device = self.model.device
        batch, state = self.model.continue_from(
            step.chunk.batch.to(device), [entry.get(source) for source in step.chunk.sources]
        )
        positions, rows = (x.to(device, non_blocking=True) for x in (step.positions, step.rows))
        return self.run_pass(batch, state, positions, rows)

    def _states_of(self, segments: list[int], chunk: Chunk, final: State) -> dict[int, State]:
        rows = [segment - chunk.segments.start for segment in segments]
        return dict(zip(segments, self.model.split_state(final, rows), strict=True))

    def _as_leaves(self, entry: dict[int, State]) -> dict[int, State]:
        def as_leaf(x: Tensor) -> Tensor:
            return x.to(self.model.device).detach().requires_grad_()

        self.entry_leaves = apply_to_collection(entry, Tensor, as_leaf)
        return dict(self.entry_leaves)

    def _collect_state_gradients(self) -> None:
        """Takes the entry states' gradients. Those of a fork's children add up."""
        for segment, state in self.entry_leaves.items():
            own = [(torch.zeros_like(x) if x.grad is None else x.grad).to(_HOST) for x in state]
            if earlier := self.state_gradients.get(segment):
                own = list(map(torch.add, own, earlier))
            self.state_gradients[segment] = own
        self.entry_leaves = {}


class _InjectGradients(torch.autograd.Function):
    """Returns 0, and in the backward pass gives each input a gradient that is known already."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return tensors[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        # The incoming gradient is fp16's loss scale, which these gradients already include.
        return None, *ctx.gradients


def _with_gradients(
    tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], final: State
) -> Tensor:
    """The whole final state joins the graph, since ZeRO-3's hooks on it must fire on all ranks."""
    unused = [tensor for layer in final for tensor in layer]
    result: Tensor = _InjectGradients.apply([*gradients, *[None] * len(unused)], *tensors, *unused)
    return result


def _moved(tensors: Any, device: torch.device) -> Any:
    return apply_to_collection(tensors, Tensor, lambda x: x.to(device))


@contextmanager
def _extra_passes() -> Iterator[None]:
    token = is_extra_pass.set(True)
    try:
        with torch.no_grad():
            yield
    finally:
        is_extra_pass.reset(token)

"""Continuous batching over a fixed pool of slots.

Prompts are prefilled as a tree, and each sample forks from its prompt's state into a free slot.
All slots decode a round of a few tokens. While the device runs the next round, the host trims what
ran past a stop, and hands the finished slots to those that wait. An RWKV state has one size, so
there is no paging, and a paused sequence costs one state.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from rwkv_rlhf.distributed.sharding import is_sharded
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.cuda_graphs import StepGraphs
from rwkv_rlhf.generation.decoding.decoder import Decoder, Results, SlotStart
from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.generation.decoding.lockstep import Lockstep
from rwkv_rlhf.generation.decoding.prefill import Prefiller
from rwkv_rlhf.generation.decoding.requests import PausedSequence, Prefix, Request
from rwkv_rlhf.generation.decoding.sampling import Features, RandomStream
from rwkv_rlhf.generation.decoding.state_pool import build_state_pool
from rwkv_rlhf.models import Architecture, Backbone
from rwkv_rlhf.models.device import total_gpu_bytes
from rwkv_rlhf.options.generation import EngineOptions, InferenceSamplingOptions, SamplingOptions
from rwkv_rlhf.text import ChatFormat

STEPS_BETWEEN_CHECKS = 8  # used where a check must synchronise with the device
REQUESTS_IN_A_PREFILL = 32  # each holds a state while it waits for a slot


class _Settings:
    """How the replies to a request are sampled, and where they stop."""

    def __init__(self, options: SamplingOptions, chat_format: ChatFormat) -> None:
        self.options = InferenceSamplingOptions(**asdict(options))
        self.detokenizer = Detokenizer(chat_format, options)
        self.token_limit = options.token_limit(chat_format.thinking)


class _Sequence:
    """One reply of a request, while it waits for a slot or is being decoded."""

    def __init__(self, request: Request, index: int, settings: _Settings) -> None:
        self.request, self.index, self.reply = request, index, request.replies[index]
        self.options, self.detokenizer = settings.options, settings.detokenizer
        self.limit = self.steps_to_launch = request.max_new_tokens or settings.token_limit
        self.earlier = request.after.sampled if request.after else ()
        self.random = RandomStream(request.seeds[index], len(self.earlier))

    def start_from(self, prefix: Prefix) -> SlotStart:
        stop_tokens = self.detokenizer.stop_tokens
        return SlotStart(prefix, self.limit, self.options, stop_tokens, self.earlier)

    def extend(self, tokens: list[int], log_probs: list[float]) -> None:
        """Appends sampled tokens up to the first stop or the limit, where it finishes the reply."""
        reply, checked = self.reply, len(self.reply.token_ids)
        reply.token_ids += tokens[: self.limit - checked]
        reply.log_probs += log_probs[: self.limit - checked]
        end = self.detokenizer.find_stop(reply.token_ids, checked)
        if end is not None:
            del reply.token_ids[end:], reply.log_probs[end:]
        if end is not None or len(reply.token_ids) == self.limit:
            reply.finish_reason = "length" if end is None else "stop"
            reply.text = self.detokenizer.reply_text(self.request.prompt, reply.token_ids)


class _Round(NamedTuple):
    """A few decoding steps that were launched, and whose tokens the host has not checked yet."""

    sequences: list[_Sequence]
    saved: dict[_Sequence, Prefix]  # the states from before these steps, where they may be needed
    results: Callable[[], Results]


class Engine:
    """Generates replies to requests by continuous batching.

    With sharded weights, all ranks must call `run` together and exhaust it.
    """

    def __init__(
        self,
        model: Backbone,
        options: EngineOptions | None = None,
        autocast_dtype: torch.dtype | None = None,
        max_replies: int | None = None,
    ) -> None:
        """Builds an engine for a model that is already on its device.

        `max_replies` is the most replies that one run will ask for, and caps the number of slots.
        """
        options, device = options or EngineOptions(), model.device
        self.model, self.autocast_dtype = model, autocast_dtype
        pool = build_state_pool(
            model, count_slots(options, model.architecture, total_gpu_bytes(device), max_replies)
        )
        self._lockstep = Lockstep(model) if any(map(is_sharded, model.parameters())) else None
        runs_ahead = pool.is_static and not model.emb.weight.is_cpu
        self.steps_between_checks = STEPS_BETWEEN_CHECKS if runs_ahead else 1
        self.checks_a_round_late = runs_ahead and not self._lockstep
        self.prefiller = Prefiller(pool, self._lockstep.before_prefill if self._lockstep else None)
        self._has_graphs = options.cuda_graphs and runs_ahead and device.type == "cuda"
        self._slots: list[_Sequence | None] = [None] * pool.slots
        self._submitted: deque[tuple[Request, _Settings]] = deque()
        self._waiting: deque[tuple[_Sequence, Prefix]] = deque()
        self._unchecked: deque[_Round] = deque()
        self._run_settings: _Settings | None = None

    @cached_property
    def decoder(self) -> Decoder:
        """The `Decoder`, whose buffers are allocated on first use."""
        return Decoder(self.prefiller.pool, self.steps_between_checks)

    @cached_property
    def graphs(self) -> StepGraphs | None:
        """The decoding step's CUDA graphs, or None if they are disabled or unsupported."""
        return StepGraphs(self.decoder) if self._has_graphs and not self._lockstep else None

    def generate(
        self,
        requests: Iterable[Request],
        options: SamplingOptions,
        chat_format: ChatFormat | None = None,
    ) -> None:
        """Generates all replies to the requests, and stores them in each request's `replies`."""
        deque(self.run(requests, options, chat_format), maxlen=0)

    def run(
        self,
        requests: Iterable[Request],
        options: SamplingOptions,
        chat_format: ChatFormat | None = None,
        expects_more: Callable[[], bool] = bool,
    ) -> Generator[list[Request], None, None]:
        """Generates replies, and every few steps yields a list of the newly finished requests.

        The list may be empty. `requests` is consumed lazily, as slots become free. The stops are
        those of `options` and of `chat_format`, which defaults to the model's. While
        `expects_more()` is true, an idle engine keeps yielding, so that the caller can `submit`
        more requests.
        """
        options.check_stops(self.model.architecture.vocab_size)
        self._run_settings = settings = _Settings(options, chat_format or self.model.chat_format)
        self._slots = [None] * len(self._slots)
        self._submitted.clear()
        self._waiting.clear()
        self._unchecked.clear()
        with self._computing():
            if self.graphs:
                self.graphs.prepare(not isinstance(options, InferenceSamplingOptions))
            if self._lockstep:
                self._lockstep.begin()
        source = ((request, settings) for request in requests)
        while True:
            with self._computing():
                if not ((running := self._fill_slots(source)) or expects_more()):
                    break
                finished = self._decode(running) if running else []
            yield finished
            if self._run_settings is not settings:
                raise UserError("Another call has taken over the model. It serves one at a time.")
        if self._lockstep:
            with self._computing():
                self._lockstep.wait_for_other_ranks()

    @property
    def slots(self) -> int:
        """The number of replies that the engine can decode at the same time."""
        return len(self._slots)

    @property
    def is_idle(self) -> bool:
        """Whether every request that was started or submitted has finished."""
        return not (self._submitted or self._waiting or any(self._slots))

    def submit(
        self, request: Request, own: tuple[InferenceSamplingOptions, ChatFormat] | None = None
    ) -> None:
        """Adds a request to the current `run`, ahead of the requests that it has not yet read.

        `own` replaces the run's options and chat format for this request. The run must then have
        `InferenceSamplingOptions` too.
        """
        assert self._run_settings
        self._submitted.append((request, _Settings(*own) if own else self._run_settings))

    def cancel(self, request: Request) -> None:
        """Drops a request and frees its slots, leaving its replies unfinished.

        Call it only while `run` is suspended at a yield.
        """
        self._submitted = deque(each for each in self._submitted if each[0] is not request)
        self._waiting = deque(each for each in self._waiting if each[0].request is not request)
        self._slots = [None if x and x.request is request else x for x in self._slots]

    def clear_cache(self) -> None:
        """Clears the cached prefix states. It must be called whenever the weights change."""
        self.prefiller.cache.clear()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        dtype = self.autocast_dtype
        # Autocast's weight cache is off, because a CUDA graph cannot capture it.
        with torch.no_grad(), torch.autocast(self.model.device.type, dtype, bool(dtype), False):
            yield

    def _fill_slots(self, source: Iterator[tuple[Request, _Settings]]) -> list[_Sequence]:
        """Fills the free slots, and returns the running sequences.

        It leaves those sequences in the first slots, with no gaps.
        """
        free = deque(slot for slot, sequence in enumerate(self._slots) if sequence is None)
        while free and (self._waiting or self._prefill(source)):
            if not (count := min(len(free), len(self._waiting))):
                continue
            slots = [free.popleft() for _ in range(count)]
            starts = []
            for slot in slots:
                sequence, prefix = self._waiting.popleft()
                self._slots[slot] = sequence
                starts.append(sequence.start_from(prefix))
            self.decoder.load(slots, starts)
        count = len(self._slots) - len(free)
        if holes := [slot for slot in free if slot < count]:
            last = [slot for slot in range(count, len(self._slots)) if self._slots[slot]]
            self.decoder.move(last, holes)
            for slot, hole in zip(last, holes, strict=True):
                self._slots[hole], self._slots[slot] = self._slots[slot], None
        return [sequence for sequence in self._slots if sequence]

    def _prefill(self, source: Iterator[tuple[Request, _Settings]]) -> bool:
        """Prefills the next few requests and queues their replies.

        Returns False if none is left.
        """
        count = min(len(self._submitted), REQUESTS_IN_A_PREFILL)
        taken = [self._submitted.popleft() for _ in range(count)]
        if not (taken := taken or list(islice(source, REQUESTS_IN_A_PREFILL))):
            return False
        prefixes = self.prefiller.prefill([request for request, _ in taken])
        for (request, settings), prefix in zip(taken, prefixes, strict=True):
            for index in range(len(request.seeds)):
                self._waiting.append((_Sequence(request, index, settings), prefix))
        return True

    def _decode(self, running: list[_Sequence]) -> list[Request]:
        """Launches a round, and checks the oldest one. It returns the requests that finished."""
        steps = min(self.steps_between_checks, max(each.steps_to_launch for each in running))
        if steps > 0:
            self._unchecked.append(self._launch(running, steps))
            if self.checks_a_round_late and len(self._unchecked) == 1:
                return []
        return self._check(self._unchecked.popleft())

    def _launch(self, running: list[_Sequence], steps: int) -> _Round:
        # The device runs past a stop string, and a state cannot be rewound. So a sequence that will
        # be paused needs its state from before the round.
        may_overshoot = steps > 1 or self.checks_a_round_late
        saved = {
            sequence: self.decoder.save(slot)
            for slot, sequence in enumerate(running)
            if may_overshoot and sequence.request.pause and sequence.detokenizer.stop_strings
        }
        for sequence in running:
            sequence.steps_to_launch -= steps
        self.decoder.begin(np.stack([sequence.random.draw(steps) for sequence in running], 1))
        self._take_steps(steps, len(running), Features.needed_by([x.options for x in running]))
        return _Round(running, saved, self.decoder.fetch(steps, len(running)))

    def _check(self, launched: _Round) -> list[Request]:
        finished, slots = [], {sequence: slot for slot, sequence in enumerate(self._slots)}
        for sequence, tokens, log_probs in zip(
            launched.sequences, *launched.results(), strict=True
        ):
            if (slot := slots.get(sequence)) is None:  # it ended or was cancelled since the launch
                continue
            request, reply = sequence.request, sequence.reply
            checked = len(reply.token_ids)
            sequence.extend(tokens, log_probs)
            if not reply.finish_reason:
                continue
            if request.pause:
                history = (*sequence.earlier, *reply.token_ids)
                at_stop_token = reply.token_ids[-1] in sequence.detokenizer.stop_tokens
                if reply.stopped and not at_stop_token and sequence in launched.saved:
                    unread = tuple(reply.token_ids[checked:])
                    paused = PausedSequence(launched.saved[sequence], unread, history)
                else:
                    paused = PausedSequence(self.decoder.save(slot), (), history)
                request.paused[sequence.index] = paused
            self._slots[slot] = None
            if all(each.finish_reason for each in request.replies):
                finished.append(request)
        return finished

    def _take_steps(self, steps: int, rows: int, features: Features) -> None:
        graph = self.graphs and self.graphs.find(rows)
        step = graph[1] if graph else partial(self.decoder.step, rows, features)
        for _ in range(steps):
            if self._lockstep:
                self._lockstep.before_step()
            step()


def count_slots(
    options: EngineOptions, shape: Architecture, gpu_bytes: int | None, max_replies: int | None
) -> int:
    """Returns the number of decoding slots, which is `options.slots` if that is set.

    The default is 64, or on a GPU as many as fit in a tenth of its memory, up to 256. The result
    never exceeds `max_replies`.
    """
    default = max(min(gpu_bytes // 10 // shape.state_bytes, 256), 1) if gpu_bytes else 64
    return min(options.slots or default, max_replies or sys.maxsize)

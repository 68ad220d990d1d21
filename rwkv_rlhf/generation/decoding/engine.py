"""Continuous batching over a fixed pool of slots.

Prompts are prefilled as a tree, and each sample forks from its prompt's state into a free slot.
All slots decode a few tokens, and only then does the host look: it trims what ran past a stop,
and hands the finished slots to those that wait. An RWKV state has one size, so there is no paging,
and a paused sequence costs one state.
"""

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from itertools import islice

import numpy as np
import torch

from rwkv_rlhf.distributed.sharding import is_sharded
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.cuda_graphs import StepGraphs
from rwkv_rlhf.generation.decoding.decoder import Decoder
from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.generation.decoding.lockstep import Lockstep
from rwkv_rlhf.generation.decoding.prefill import Prefiller
from rwkv_rlhf.generation.decoding.requests import PausedSequence, Prefix, Request
from rwkv_rlhf.generation.decoding.sampling import RandomStream
from rwkv_rlhf.generation.decoding.state_pool import build_state_pool
from rwkv_rlhf.models import Architecture, Backbone
from rwkv_rlhf.options.generation import EngineOptions, InferenceSamplingOptions, SamplingOptions
from rwkv_rlhf.text import ChatFormat

STEPS_BETWEEN_CHECKS = 8  # where a check has to wait for the device
_REQUESTS_IN_A_PREFILL = 32  # each holds a state while it waits for a slot


class _Sequence:
    """One reply of a request."""

    def __init__(self, request: Request, index: int, max_new_tokens: int) -> None:
        self.request, self.index, self.reply = request, index, request.replies[index]
        self.limit = request.max_new_tokens or max_new_tokens
        self.earlier = request.after.sampled if request.after else ()
        self.random = RandomStream(request.seeds[index], len(self.earlier))

    @property
    def remaining(self) -> int:
        return self.limit - len(self.reply.token_ids)


class Engine:
    """With sharded weights, all ranks must call `run` together, and take it to its end."""

    def __init__(
        self,
        model: Backbone,
        options: EngineOptions | None = None,
        autocast_dtype: torch.dtype | None = None,
        max_replies: int | None = None,
    ) -> None:
        """The model must be on its device. `max_replies` in one run caps the slots."""
        options, device = options or EngineOptions(), model.device
        self.model, self.autocast_dtype = model, autocast_dtype
        pool = build_state_pool(
            model, count_slots(options, model.architecture, device, max_replies)
        )
        self._lockstep = Lockstep(model) if any(map(is_sharded, model.parameters())) else None
        runs_ahead = pool.is_static and not model.emb.weight.is_cpu
        self.steps_between_checks = STEPS_BETWEEN_CHECKS if runs_ahead else 1
        self.prefiller = Prefiller(pool, self._lockstep.before_prefill if self._lockstep else None)
        self._has_graphs = options.cuda_graphs and runs_ahead and device.type == "cuda"
        self._slots: list[_Sequence | None] = [None] * pool.slots
        self._submitted: deque[Request] = deque()
        self._waiting: deque[tuple[_Sequence, Prefix]] = deque()
        self._current_run = object()

    @cached_property
    def decoder(self) -> Decoder:
        """With the buffers of the step."""
        return Decoder(self.prefiller.pool, self.steps_between_checks)

    @cached_property
    def graphs(self) -> StepGraphs | None:
        """Of the step, where it can have them."""
        return StepGraphs(self.decoder) if self._has_graphs and not self._lockstep else None

    def generate(
        self,
        requests: Iterable[Request],
        options: SamplingOptions,
        chat_format: ChatFormat | None = None,
    ) -> None:
        """Takes `run` to its end."""
        deque(self.run(requests, options, chat_format), maxlen=0)

    def run(
        self,
        requests: Iterable[Request],
        options: SamplingOptions,
        chat_format: ChatFormat | None = None,
        expects_more: Callable[[], bool] = bool,
    ) -> Generator[list[Request], None, None]:
        """After each check, yields the requests that it has finished. They are taken as needed.

        The stops are those of the options and of `chat_format`, which is by default the model's.
        While `expects_more` is true, it goes on yielding though it is idle, for `submit`.
        """
        options.check_stops(self.model.architecture.vocab_size)
        detokenizer = Detokenizer(chat_format or self.model.chat_format, options)
        self._current_run = this_run = object()
        self._slots = [None] * len(self._slots)
        self._submitted.clear()
        self._waiting.clear()
        with self._computing():
            self.decoder.configure(
                InferenceSamplingOptions(**asdict(options)), detokenizer.stop_tokens
            )
            if self.graphs:
                self.graphs.prepare()
            if self._lockstep:
                self._lockstep.begin()
        source = iter(requests)
        while True:
            with self._computing():
                if not ((running := self._fill_slots(source)) or expects_more()):
                    break
                finished = self._decode(running, detokenizer) if running else []
            yield finished
            if self._current_run is not this_run:
                raise UserError("Another call has taken over the model. It serves one at a time.")
        if self._lockstep:
            with self._computing():
                self._lockstep.wait_for_other_ranks()

    @property
    def slots(self) -> int:
        """How many replies it decodes at a time."""
        return len(self._slots)

    @property
    def is_idle(self) -> bool:
        """Whether all that it has taken, or been submitted, is finished."""
        return not (self._submitted or self._waiting or any(self._slots))

    def submit(self, request: Request) -> None:
        """Adds to the run that is under way, ahead of the requests that it has not yet taken."""
        self._submitted.append(request)

    def cancel(self, request: Request) -> None:
        """Between two checks. Its slots are free at once, and its replies stay unfinished."""
        self._submitted = deque(each for each in self._submitted if each is not request)
        self._waiting = deque(each for each in self._waiting if each[0].request is not request)
        self._slots = [None if x and x.request is request else x for x in self._slots]

    def clear_cache(self) -> None:
        """Must be called when the weights change."""
        self.prefiller.cache.clear()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        dtype = self.autocast_dtype
        # A graph cannot hold what autocast has cached.
        with torch.no_grad(), torch.autocast(self.model.device.type, dtype, bool(dtype), False):
            yield

    def _fill_slots(self, source: Iterator[Request]) -> list[_Sequence]:
        """Returns the running sequences, which it leaves in the first slots."""
        free = deque(slot for slot, sequence in enumerate(self._slots) if sequence is None)
        while free and (self._waiting or self._prefill(source)):
            if not (count := min(len(free), len(self._waiting))):
                continue
            slots = [free.popleft() for _ in range(count)]
            sequences, prefixes = zip(*(self._waiting.popleft() for _ in slots), strict=True)
            self.decoder.load(slots, prefixes, [sequence.earlier for sequence in sequences])
            for slot, sequence in zip(slots, sequences, strict=True):
                self._slots[slot] = sequence
        count = len(self._slots) - len(free)
        if holes := [slot for slot in free if slot < count]:
            last = [slot for slot in range(count, len(self._slots)) if self._slots[slot]]
            self.decoder.move(last, holes)
            for slot, hole in zip(last, holes, strict=True):
                self._slots[hole], self._slots[slot] = self._slots[slot], None
        return [sequence for sequence in self._slots if sequence]

    def _prefill(self, source: Iterator[Request]) -> bool:
        """Of the next few requests. False if there are none."""
        count = min(len(self._submitted), _REQUESTS_IN_A_PREFILL)
        requests = [self._submitted.popleft() for _ in range(count)]
        if not (requests := requests or list(islice(source, _REQUESTS_IN_A_PREFILL))):
            return False
        for request, prefix in zip(requests, self.prefiller.prefill(requests), strict=True):
            for index in range(len(request.seeds)):
                sequence = _Sequence(request, index, self.decoder.options.max_new_tokens)
                self._waiting.append((sequence, prefix))
        return True

    def _decode(self, running: list[_Sequence], detokenizer: Detokenizer) -> list[Request]:
        remaining = [sequence.remaining for sequence in running]
        steps = min(self.steps_between_checks, max(remaining))
        # A state cannot be rewound, so one that runs past a stop string goes on from here.
        may_overshoot = steps > 1 and detokenizer.stop_strings
        saved = {
            slot: self.decoder.save(slot)
            for slot, sequence in enumerate(running)
            if may_overshoot and sequence.request.pause
        }
        self.decoder.begin(remaining, np.stack([each.random.draw(steps) for each in running], 1))
        self._take_steps(steps, len(running))

        finished = []
        results = zip(running, *self.decoder.results(steps, len(running)), strict=True)
        for slot, (sequence, tokens, log_probs) in enumerate(results):
            request, reply = sequence.request, sequence.reply
            checked = len(reply.token_ids)
            reply.token_ids += tokens[: remaining[slot]]
            reply.log_probs += log_probs[: remaining[slot]]
            end = detokenizer.find_stop(reply.token_ids, checked)
            if end is None and sequence.remaining:
                continue
            overshot = end is not None and end < len(reply.token_ids)
            if end is not None:
                del reply.token_ids[end:], reply.log_probs[end:]
            reply.finish_reason = "length" if end is None else "stop"
            reply.text = detokenizer.reply_text(request.prompt, reply.token_ids)
            if request.pause:
                sampled = (*sequence.earlier, *reply.token_ids)
                if overshot and reply.token_ids[-1] not in detokenizer.stop_tokens:
                    paused = PausedSequence(saved[slot], tuple(reply.token_ids[checked:]), sampled)
                else:
                    paused = PausedSequence(self.decoder.save(slot), (), sampled)
                request.paused[sequence.index] = paused
            self._slots[slot] = None
            if all(each.finish_reason for each in request.replies):
                finished.append(request)
        return finished

    def _take_steps(self, steps: int, rows: int) -> None:
        graph = self.graphs and self.graphs.find(rows)
        step = graph[1] if graph else partial(self.decoder.step, rows)
        for _ in range(steps):
            if self._lockstep:
                self._lockstep.before_step()
            step()


def state_bytes(shape: Architecture) -> int:
    """At most, of one slot. A transformer's is taken to have 1,024 tokens."""
    vectors = 2 + (shape.head_size or 2) if shape.version else 1024
    return 4 * shape.layers * shape.width * vectors


def count_slots(
    options: EngineOptions, shape: Architecture, device: torch.device, max_replies: int | None
) -> int:
    """Unless the options say, 64; or on a GPU, up to 256 in a tenth of its memory."""
    default = 64
    if device.type == "cuda":
        memory: int = torch.cuda.get_device_properties(device).total_memory
        default = max(min(memory // 10 // state_bytes(shape), 256), 1)
    return min(options.slots or default, max_replies or sys.maxsize)

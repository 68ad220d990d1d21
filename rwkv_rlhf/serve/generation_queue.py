"""Feeds concurrent HTTP requests to the generation engine, with continuous batching.

The engine uses one set of sampling options for all slots. Requests with equal options are therefore
decoded together, and a request with other options waits until the earlier ones have finished.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from queue import SimpleQueue

from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.text import ChatFormat


@dataclass(eq=False)
class _Job:
    request: Request
    sampling: InferenceSamplingOptions
    is_streamed: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    events: asyncio.Queue[list[str] | Exception | None] = field(default_factory=asyncio.Queue)
    is_abandoned: bool = False

    def tell(self, event: list[str] | Exception | None) -> None:
        if not self.is_abandoned:
            self.loop.call_soon_threadsafe(self.events.put_nowait, event)


class GenerationQueue:
    """Queues generation requests from async handlers, and runs the engine on one worker thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arrived: SimpleQueue[_Job] = SimpleQueue()
        self._waiting: deque[_Job] = deque()
        self._running: dict[_Job, list[int]] = {}  # characters streamed so far, per reply
        threading.Thread(target=self._work, daemon=True).start()

    def chat_format(self, sampling: InferenceSamplingOptions) -> ChatFormat:
        """Returns the model's chat format, with the chat template and the request's `thinking`."""
        own = self.engine.model.chat_format
        return own.as_chat().with_settings(thinking=sampling.thinking)

    async def generate(
        self, request: Request, sampling: InferenceSamplingOptions, is_streamed: bool
    ) -> AsyncGenerator[list[str], None]:
        """Generates the request's replies, which are stored in `request.replies`.

        If `is_streamed`, it yields lists with the new text of each reply. Closing the generator
        early cancels the request, and frees its slots.
        """
        self._arrived.put(job := _Job(request, sampling, is_streamed))
        try:
            while (event := await job.events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            job.is_abandoned = True

    def _work(self) -> None:
        while True:
            if not self._waiting:
                self._waiting.append(self._arrived.get())
            first = self._waiting[0]
            try:
                self._run(first.sampling)
            except Exception as error:  # such as a lack of memory; later requests may fit
                failed, self._running = {first, *self._running}, {}
                self._waiting = deque(job for job in self._waiting if job not in failed)
                for job in failed:
                    job.tell(error)

    def _run(self, sampling: InferenceSamplingOptions) -> None:
        chat_format = self.chat_format(sampling)
        detokenizer = Detokenizer(chat_format, sampling)

        def next_fits() -> bool:
            return bool(self._waiting) and self._waiting[0].sampling == sampling

        for finished in self.engine.run([], sampling, chat_format, next_fits):
            for job in list(self._running):
                self._report(job, job.request in finished, detokenizer)
            self._waiting += [self._arrived.get() for _ in range(self._arrived.qsize())]
            self._waiting = deque(job for job in self._waiting if not job.is_abandoned)
            while next_fits():
                job = self._waiting.popleft()
                self._running[job] = [0] * len(job.request.replies)
                self.engine.submit(job.request)

    def _report(self, job: _Job, is_finished: bool, detokenizer: Detokenizer) -> None:
        request, told = job.request, self._running[job]
        if any(math.isnan(x) for reply in request.replies for x in reply.log_probs[-1:]):
            raise FloatingPointError("The model's outputs are not finite.")
        if job.is_streamed:
            texts = [
                each.text
                if each.finish_reason
                else detokenizer.settled_text(request.prompt, each.token_ids)
                for each in request.replies
            ]
            if any(pieces := [text[length:] for text, length in zip(texts, told, strict=True)]):
                self._running[job] = [
                    length + len(x) for length, x in zip(told, pieces, strict=True)
                ]
                job.tell(pieces)
        if is_finished or job.is_abandoned:
            self.engine.cancel(request)
            del self._running[job]
            job.tell(None)

"""Feeds concurrent HTTP requests to the generation engine, with continuous batching.

Requests with any mix of sampling options and stops are decoded together.
"""

import asyncio
import math
import threading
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
    detokenizer: Detokenizer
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
        # The characters of each reply that were streamed so far, or None before it is submitted.
        self._running: dict[_Job, list[int] | None] = {}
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
        detokenizer = Detokenizer(self.chat_format(sampling), sampling)
        self._arrived.put(job := _Job(request, sampling, detokenizer, is_streamed))
        try:
            while (event := await job.events.get()) is not None:
                if isinstance(event, Exception):
                    raise event
                yield event
        finally:
            job.is_abandoned = True

    def _work(self) -> None:
        while True:
            self._running = {self._arrived.get(): None}
            try:
                self._run()
            except Exception as error:  # such as a lack of memory; later requests may fit
                for job in self._running:
                    job.tell(error)

    def _run(self) -> None:
        """Runs the engine until no job is left."""
        options = InferenceSamplingOptions()
        for finished in self.engine.run([], options, expects_more=lambda: bool(self._running)):
            self._running |= {self._arrived.get(): None for _ in range(self._arrived.qsize())}
            for job, told in list(self._running.items()):
                if told is None:
                    self.engine.submit(job.request, (job.sampling, job.detokenizer.chat_format))
                    self._running[job] = told = [0] * len(job.request.replies)
                self._report(job, told, job.request in finished)

    def _report(self, job: _Job, told: list[int], is_finished: bool) -> None:
        request, detokenizer = job.request, job.detokenizer
        if any(math.isnan(x) for reply in request.replies for x in reply.log_probs[-1:]):
            job.tell(FloatingPointError("The model's outputs are not finite."))
            job.is_abandoned = True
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

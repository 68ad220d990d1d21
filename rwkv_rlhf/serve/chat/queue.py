"""Feeds concurrent HTTP requests to the generation engine, with continuous batching.

Requests with any mix of sampling options and stops are decoded together.
"""

import asyncio
import math
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.text import ChatFormat, Text


@dataclass(eq=False)
class _Job:
    request: Request
    sampling: InferenceSamplingOptions
    detokenizer: Detokenizer
    is_streamed: bool
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)
    texts: list[str] = field(default_factory=list)  # only the latest, however slow the client is
    error: Exception | None = None
    is_over: bool = False

    def notify(self) -> None:
        with suppress(RuntimeError):  # the handler has left, and its event loop is closed
            self.loop.call_soon_threadsafe(self.has_news.set)

    def end(self, error: Exception | None = None) -> None:
        if not self.is_over:
            self.error, self.is_over = error, True
            self.notify()


class GenerationQueue:
    """Queues generation requests from async handlers, and runs the engine on one worker thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._arrived: SimpleQueue[_Job] = SimpleQueue()
        self._running: list[_Job] = []
        threading.Thread(target=self._work, daemon=True).start()

    def chat_format(self, sampling: InferenceSamplingOptions) -> ChatFormat:
        """Returns the model's chat format, with the chat template and the request's `thinking`."""
        own = self.engine.model.chat_format
        return own.as_chat().with_settings(thinking=sampling.thinking)

    async def warm_up(self, prompt: Text) -> None:
        """Generates a few tokens with every part of sampling, so that its kernels are built."""
        sampling = InferenceSamplingOptions(max_new_tokens=2, top_p=0.9, presence_penalty=0.1)
        request = build_request(self.chat_format(sampling), prompt, (0,), 2)
        async for _ in self.generate(request, sampling, is_streamed=True):
            pass

    async def generate(
        self, request: Request, sampling: InferenceSamplingOptions, is_streamed: bool
    ) -> AsyncGenerator[list[str], None]:
        """Generates the request's replies, which are stored in `request.replies`.

        If `is_streamed`, it yields lists with each reply's text so far. Closing the generator early
        cancels the request, and frees its slots.
        """
        detokenizer = Detokenizer(self.chat_format(sampling), sampling)
        self._arrived.put(job := _Job(request, sampling, detokenizer, is_streamed))
        try:
            while await job.has_news.wait() and not job.is_over:
                job.has_news.clear()
                yield job.texts
            if job.error:
                raise job.error
        finally:
            job.is_over = True

    def _work(self) -> None:
        while True:
            self._running = [self._arrived.get()]
            try:
                self._run()
            except Exception as error:  # such as a lack of memory; later requests may fit
                for job in self._running:
                    job.end(error)

    def _run(self) -> None:
        """Runs the engine until no job is left."""
        options, submitted = InferenceSamplingOptions(), 0
        for finished in self.engine.run([], options, expects_more=lambda: bool(self._running)):
            self._running += [self._arrived.get() for _ in range(self._arrived.qsize())]
            for job in self._running[submitted:]:
                self.engine.submit(job.request, (job.sampling, job.detokenizer.chat_format))
            self._running = [job for job in self._running if self._report(job, finished)]
            submitted = len(self._running)

    def _report(self, job: _Job, finished: list[Request]) -> bool:
        """Tells a job's handler what is new, and returns whether the job continues."""
        request = job.request
        if any(math.isnan(x) for reply in request.replies for x in reply.log_probs[-1:]):
            job.end(FloatingPointError("The model's outputs are not finite."))
        elif request in finished:
            job.end()
        if job.is_over:
            self.engine.cancel(request)
            return False
        if job.is_streamed and request.replies[0].token_ids:
            job.texts = [
                each.text
                if each.finish_reason
                else job.detokenizer.settled_text(request.prompt, each.token_ids)
                for each in request.replies
            ]
            job.notify()
        return True

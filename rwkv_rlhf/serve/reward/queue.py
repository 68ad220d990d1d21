"""Batches concurrent scoring requests together, so that they can share prompt prefixes."""

import asyncio
import sys
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import islice
from queue import SimpleQueue
from typing import Any, NamedTuple

from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.reward.inputs import record_images, record_sequences
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.packing import Images, Span
from rwkv_rlhf.serve.image_intake import ImageIntake
from rwkv_rlhf.text.messages import Text, as_messages

_RESPONSES_AT_A_TIME = 4
# A batch is answered as a whole, and a client that waits too long gives up.
TOKENS_IN_A_BATCH = 32_768


class _Job(NamedTuple):
    groups: list[list[Span]]
    images: Images
    tokens: int
    predictions: "Future[list[Tensor]]"


class Scored(NamedTuple):
    """The scores of one request's responses, with any details and the number of tokens read."""

    scores: list[float]
    details: dict[str, Any]  # as `Readout.details`
    tokens: int


class ScoringQueue:
    """Queues scoring requests from async handlers, and runs the reward model on one thread."""

    def __init__(self, model: RewardModel, max_tokens: int) -> None:
        self.model, self.max_tokens = model, max_tokens
        self._intake = ImageIntake(model.rwkv, max_tokens)
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    async def warm_up(self, prompt: Text) -> None:
        """Scores two responses to a prompt, so that the model's kernels are built."""
        with warnings.catch_warnings(action="ignore"):  # they would be about no client's text
            job = self._prepare([Record(prompt, ("Yes.", "No."))], sys.maxsize)
        self._jobs.put(job)
        await asyncio.wrap_future(job.predictions)

    async def score(self, records: Sequence[Record], normalize: bool) -> Scored:
        """Scores the records' responses. Raises UserError if they exceed `max_tokens` in total."""
        records = await self._intake.shrink(records)
        self._jobs.put(job := await asyncio.to_thread(self._prepare, records, self.max_tokens))
        predictions = await asyncio.wrap_future(job.predictions)
        rewards = self.model.rewards_from(predictions, normalize).mean(-1)
        if not rewards.isfinite().all():
            raise FloatingPointError("The model's rewards are not finite.")
        return Scored(rewards.tolist(), self.model.readout.details(predictions), job.tokens)

    def _prepare(self, records: Sequence[Record], max_tokens: int) -> _Job:
        """Tokenises the records. Raises UserError if they have over `max_tokens` in total.

        Responses are tokenised a few at a time. Each gets a copy of the prompt, so a request over
        the limit must be rejected before all the copies are made.
        """
        groups, tokens = list[list[Span]](), 0
        for record in records:
            groups.append([])
            if record.has_roles:  # every slice of the responses must then have roles too
                turns = tuple(as_messages(response, "assistant") for response in record.responses)
                record = record._replace(responses=turns)
            for start in range(0, len(record.responses), _RESPONSES_AT_A_TIME):
                some = record.responses[start : start + _RESPONSES_AT_A_TIME]
                sequences = record_sequences(
                    record._replace(responses=some), self.model.rwkv.chat_format, self.model.args
                )
                if (tokens := tokens + sum(map(len, sequences))) > max_tokens:
                    raise UserError(
                        f"The responses, each with its prompt, have over {max_tokens:,} "
                        "tokens (--max_tokens). Send fewer, or shorter ones."
                    )
                groups[-1] += sequences
        return _Job(groups, record_images(records), tokens, Future())

    def _next_batch(self) -> list[_Job]:
        """Waits for a job, and returns the oldest ones whose clients are still waiting."""
        jobs, tokens = list[_Job](), 0
        while not jobs or (tokens < TOKENS_IN_A_BATCH and not self._jobs.empty()):
            if (job := self._jobs.get()).predictions.set_running_or_notify_cancel():
                jobs.append(job)
                tokens += job.tokens
        return jobs

    def _work(self) -> None:
        while True:
            jobs = self._next_batch()
            jobs.sort(key=lambda job: job.groups[0][0].tobytes())  # batch similar prompts
            groups = [group for job in jobs for group in job.groups]
            images = {digest: image for job in jobs for digest, image in job.images.items()}
            try:
                predictions = iter(self.model.predict_sequences(groups, images))
            except Exception as error:  # such as a lack of memory; the next batch may fit
                for job in jobs:
                    job.predictions.set_exception(error)
                continue
            for job in jobs:
                job.predictions.set_result([*islice(predictions, sum(map(len, job.groups)))])

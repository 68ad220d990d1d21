"""The routes that serve a reward model: `/score`, OpenRLHF's `/get_reward`, and `/v1/rerank`."""

import asyncio
import math
import secrets
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter
from pydantic import Field

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.reward.inputs import scorable_records
from rwkv_rlhf.serve.request_body import RequestBody
from rwkv_rlhf.serve.reward.queries import split_query
from rwkv_rlhf.serve.reward.queue import ScoringQueue
from rwkv_rlhf.text import ChatFormat

TextOrMessages = str | list[dict[str, Any]]


class ScoreRequest(RequestBody):
    """The body of a `/score` request, whose fields are the arguments of `RewardModel.score`."""

    prompt: TextOrMessages = ""
    responses: Annotated[list[TextOrMessages], Field(min_length=1)]
    normalize: bool = False

    def as_records(self, are_sampled: bool = False) -> list[Record]:
        """Converts the request to records to score. Raises UserError for malformed messages."""
        return scorable_records(self.prompt, self.responses, are_sampled)


class OpenRLHFRequest(RequestBody):
    """The body of a `/get_reward` request, in OpenRLHF's format.

    Each `query` is a prompt followed by its reply. `records` is this package's extension: the same
    prompts and replies, without the policy's chat template applied.
    """

    ignored: ClassVar = (*RequestBody.ignored, "labels")

    query: Annotated[list[str], Field(min_length=1)]
    prompts: list[str] = Field([])
    records: list[ScoreRequest] = Field([])

    def as_records(self, chat_format: ChatFormat) -> list[Record]:
        """Converts the request to records to score. Raises UserError if it is malformed."""
        prompts = self.prompts or [""] * len(self.query)
        if len(prompts) != len(self.query):
            raise UserError(f"There are {len(prompts)} prompts for {len(self.query)} queries.")
        if self.records:
            return [record for each in self.records for record in each.as_records(are_sampled=True)]
        return [split_query(*pair, chat_format) for pair in zip(self.query, prompts, strict=True)]


class RerankRequest(RequestBody):
    """The body of a `/v1/rerank` request, in vLLM's format."""

    neutral: ClassVar = {"truncate_prompt_tokens": 0}

    query: str
    documents: Annotated[list[str], Field(min_length=1)]
    top_n: Annotated[int, Field(ge=0)] = 0
    use_activation: bool = True
    return_documents: bool = True


def reward_routes(queue: ScoringQueue, name: str) -> APIRouter:
    """Returns a router with `/score`, `/get_reward` and `/v1/rerank`, for the model `name`."""
    router = APIRouter()

    @router.post("/score")
    async def score(body: ScoreRequest) -> dict[str, Any]:
        scored = await queue.score(body.as_records(), body.normalize)
        return {"scores": scored.scores, **scored.details}

    @router.post("/get_reward")
    async def get_reward(body: OpenRLHFRequest) -> dict[str, Any]:
        records = await asyncio.to_thread(body.as_records, queue.model.rwkv.chat_format)
        rewards = (await queue.score(records, normalize=True)).scores
        return {"rewards": rewards, "scores": rewards, "extra_logs": {}}

    @router.post("/v1/rerank")
    async def rerank(body: RerankRequest) -> dict[str, Any]:
        records = scorable_records(body.query, body.documents)
        scores, _, tokens = await queue.score(records, normalize=False)
        order = sorted(range(len(scores)), key=lambda index: -scores[index])
        if body.use_activation and queue.model.gives_log_odds:
            scores = [(1 + math.tanh(value / 2)) / 2 for value in scores]  # the sigmoid
        results = [
            {"index": at, "relevance_score": scores[at]}
            | ({"document": {"text": body.documents[at]}} if body.return_documents else {})
            for at in order[: body.top_n or None]
        ]
        identity = {"id": f"rerank-{secrets.token_hex(12)}", "model": name}
        return identity | {"usage": {"total_tokens": tokens}, "results": results}

    return router

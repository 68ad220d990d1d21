"""The routes that serve a reward model: `/score`, OpenRLHF's `/get_reward`, and `/v1/rerank`."""

import math
import secrets
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models.reward.inputs import scorable_records
from rwkv_rlhf.serve.scoring_queue import ScoringQueue
from rwkv_rlhf.text import ChatFormat, as_prompt, as_text
from rwkv_rlhf.text.transcripts import as_conversation, bot_turns

TextOrMessages = str | list[dict[str, Any]]


class ScoreRequest(BaseModel):
    """The body of a `/score` request, whose fields are the arguments of `RewardModel.score`."""

    model_config = ConfigDict(extra="forbid")

    prompt: TextOrMessages = ""
    responses: Annotated[list[TextOrMessages], Field(min_length=1)]
    normalize: bool = False

    def as_records(self, are_sampled: bool = False) -> list[Record]:
        """Converts the request to records to score. Raises UserError for malformed messages."""
        return scorable_records(self.prompt, self.responses, are_sampled)


class OpenRLHFRequest(BaseModel):
    """The body of a `/get_reward` request, in OpenRLHF's format.

    Each `query` is a prompt followed by its reply. `records` is this package's extension: the same
    prompts and replies, without the policy's chat template applied.
    """

    query: Annotated[list[str], Field(min_length=1)]
    prompts: list[str] | None = None
    records: list[ScoreRequest] | None = None


class RerankRequest(BaseModel):
    """The body of a `/v1/rerank` request, in vLLM's format."""

    query: str
    documents: Annotated[list[str], Field(min_length=1)]
    top_n: Annotated[int, Field(ge=0)] = 0
    use_activation: bool = True


def reward_routes(queue: ScoringQueue, name: str) -> APIRouter:
    """Returns a router with `/score`, `/get_reward` and `/v1/rerank` for the model called
    `name`."""
    router = APIRouter()

    @router.post("/score")
    async def score(body: ScoreRequest) -> dict[str, Any]:
        scored = await queue.score(body.as_records(), body.normalize)
        return {"scores": scored.scores, **scored.details}

    @router.post("/get_reward")
    async def get_reward(body: OpenRLHFRequest) -> dict[str, Any]:
        prompts = body.prompts or [""] * len(body.query)
        if len(prompts) != len(body.query):
            raise UserError(f"There are {len(prompts)} prompts for {len(body.query)} queries.")
        given = body.records or ()
        records = [record for each in given for record in each.as_records(are_sampled=True)] or [
            _split_query(*pair, queue.model.rwkv.chat_format)
            for pair in zip(body.query, prompts, strict=True)
        ]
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
            {"index": at, "document": {"text": body.documents[at]}, "relevance_score": scores[at]}
            for at in order[: body.top_n or None]
        ]
        identity = {"id": f"rerank-{secrets.token_hex(12)}", "model": name}
        return identity | {"usage": {"total_tokens": tokens}, "results": results}

    return router


def _split_query(query: str, prompt: str, chat_format: ChatFormat) -> Record:
    """Splits an OpenRLHF query (prompt + reply + stop string or end token) into a record."""
    as_text(query)  # raises for a lone surrogate
    if not query.startswith(prompt):
        raise UserError(f"A query must start with its prompt, and this does not: {query!r:.80}")
    tokenizer, reply = chat_format.tokenizer, query[len(prompt) :]
    marks = (tokenizer.eos_token, tokenizer.decode([tokenizer.eos_token_id]))
    for mark in marks:
        prompt, reply = prompt.removeprefix(mark), reply if prompt else reply.removeprefix(mark)
    for mark in (*marks, *chat_format.stop_strings):
        reply = reply.removesuffix(mark)
    if not prompt and not isinstance(turns := as_conversation(reply), str):
        return Record(turns[:-1], (turns[-1:],))
    if not prompt and (turns := bot_turns(reply)) and turns[-1].role == "assistant":
        return Record(turns[:-1], (turns[-1].content,))
    asked = as_prompt(prompt)
    return Record(asked, (reply.strip() if chat_format.shows_roles(asked) else reply,))

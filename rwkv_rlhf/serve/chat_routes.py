"""The OpenAI-compatible chat completions route, for serving a language model."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse, Response, StreamingResponse

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.options.generation import InferenceSamplingOptions
from rwkv_rlhf.options.validation import from_keywords
from rwkv_rlhf.serve.generation_queue import GenerationQueue
from rwkv_rlhf.serve.guard import server_error_response
from rwkv_rlhf.text import as_prompt
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.tool_calls import parse_turn
from rwkv_rlhf.text.tool_json import read_tools

DEFAULT_MAX_TOKENS = 1024
_MAX_STOP_CHARACTERS = 256
_SAMPLING = {
    "temperature",
    "top_p",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "stop",
    "thinking",
}


class ChatRequest(BaseModel):
    """The body of an OpenAI-style chat completion request.

    Unsupported fields that would change the reply, such as `logit_bias`, are rejected. Other
    unknown fields are ignored.
    """

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    n: Annotated[int | None, Field(ge=1, le=128)] = None
    seed: int | None = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None
    max_completion_tokens: Annotated[int | None, Field(ge=1)] = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Annotated[list[str], Field(max_length=16)] | None = None
    thinking: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, Any] | None, Field(max_length=0)] = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None


class _Completion:
    """Generates the response to one chat request. The constructor raises UserError if invalid."""

    def __init__(self, body: ChatRequest, queue: GenerationQueue, name: str, limit: int) -> None:
        self.body, self.queue = body, queue
        self.header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
        }
        given = body.model_dump(include=_SAMPLING, exclude_none=True)
        if 0 < given.get("temperature", 0) < 1e-5:  # the logits would overflow
            given["temperature"] = 0
        self.sampling = from_keywords(InferenceSamplingOptions, given)
        self.sampling.check_stops(queue.engine.model.architecture.vocab_size)
        if any(len(stop) > _MAX_STOP_CHARACTERS for stop in self.sampling.stop):
            raise UserError(f"A stop string may have at most {_MAX_STOP_CHARACTERS} characters.")
        tools = read_tools(None if body.tool_choice == "none" else body.tools)
        self.tool_names = [tool["function"]["name"] for tool in json.loads(tools or "[]")]
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        prompt, samples = with_tools(as_prompt(body.messages), tools), body.n or 1
        self.request = build_request(queue.chat_format(self.sampling), prompt, (seed, 0), samples)
        room = (limit - len(self.request.tokens)) // samples
        wanted = body.max_completion_tokens or body.max_tokens
        if (wanted or 1) > room:
            raise UserError(
                f"The prompt has {len(self.request.tokens):,} tokens, and with {samples} x "
                f"{wanted or 1:,} new ones that is over the limit of {limit:,} (--max_tokens)."
            )
        self.request.max_new_tokens = wanted or min(room, DEFAULT_MAX_TOKENS)

    async def whole(self) -> dict[str, Any]:
        async for _ in self.queue.generate(self.request, self.sampling, is_streamed=False):
            pass
        choices = [
            {"index": index, "message": message, "finish_reason": reason}
            for index, (message, reason) in enumerate(map(self._message, self.request.replies))
        ]
        return self.header | {
            "object": "chat.completion",
            "choices": choices,
            "usage": self._usage(),
        }

    async def events(self) -> AsyncIterator[str]:
        """Yields the server-sent events of a streamed response.

        A failure is sent as a last event, since the HTTP status has already been sent.
        """
        try:
            async with aclosing(self._events()) as events:
                async for event in events:
                    yield event
        except Exception as error:
            logging.getLogger("uvicorn.error").exception("A streamed request failed")
            yield f"data: {bytes(server_error_response(error).body).decode()}\n\n"

    async def _events(self) -> AsyncGenerator[str, None]:
        """Yields the response's chunks as server-sent events, and lets failures propagate.

        With tools, a turn is sent whole, since only then is it known which part is a tool call.
        """
        is_live, replies = not self.tool_names, self.request.replies
        for index in range(len(replies)):
            yield self._chunk(index, {"role": "assistant", "content": ""})
        async with aclosing(self.queue.generate(self.request, self.sampling, is_live)) as updates:
            async for pieces in updates:
                for index, piece in enumerate(pieces):
                    if piece:
                        yield self._chunk(index, {"content": piece})
        for index, (message, reason) in enumerate(map(self._message, replies)):
            del message["role"]
            yield self._chunk(index, {} if is_live else message, reason)
        if (self.body.stream_options or {}).get("include_usage"):
            yield self._event(choices=[], usage=self._usage())
        yield "data: [DONE]\n\n"

    def _message(self, reply: Reply) -> tuple[dict[str, Any], str | None]:
        """Returns a reply's OpenAI message and finish reason. An unparsable call stays text."""
        turn = parse_turn(reply.text, self.tool_names if reply.stopped else ()).message
        if not turn.tool_calls:
            return {"role": "assistant", "content": reply.text}, reply.finish_reason
        calls = [
            {
                "index": index,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for index, call in enumerate(turn.tool_calls)
        ]
        content = turn._replace(tool_calls=()).assistant_text() or None
        return {"role": "assistant", "content": content, "tool_calls": calls}, "tool_calls"

    def _usage(self) -> dict[str, int]:
        read, new = len(self.request.tokens), sum(len(x.token_ids) for x in self.request.replies)
        return {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}

    def _chunk(self, index: int, delta: dict[str, Any], reason: str | None = None) -> str:
        return self._event(choices=[{"index": index, "delta": delta, "finish_reason": reason}])

    def _event(self, **fields: Any) -> str:
        return f"data: {json.dumps(self.header | {'object': 'chat.completion.chunk'} | fields)}\n\n"


def chat_routes(queue: GenerationQueue, name: str, max_tokens: int) -> APIRouter:
    """Returns a router with `/v1/chat/completions`, whose responses call the model `name`."""
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, connection: HttpRequest) -> Response:
        completion = await asyncio.to_thread(_Completion, body, queue, name, max_tokens)
        if body.stream:
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        # The body has been read, so all that can still be received is a disconnect.
        answer, left = map(asyncio.ensure_future, (completion.whole(), connection.receive()))
        try:
            await asyncio.wait((answer, left), return_when=asyncio.FIRST_COMPLETED)
            return JSONResponse(answer.result()) if answer.done() else Response(status_code=499)
        finally:
            answer.cancel()
            left.cancel()

    return router

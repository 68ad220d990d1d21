"""The OpenAI-compatible chat completions route, for serving a language model."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter
from starlette.responses import JSONResponse, Response, StreamingResponse

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation.text_generation import build_request
from rwkv_rlhf.options.generation import THINKING_REPLY_TOKENS
from rwkv_rlhf.serve.chat.queue import GenerationQueue
from rwkv_rlhf.serve.chat.reply_reader import ReplyReader
from rwkv_rlhf.serve.chat.request import ChatRequest
from rwkv_rlhf.serve.image_intake import ImageIntake
from rwkv_rlhf.serve.responses import BadField, server_error_response
from rwkv_rlhf.text import Text, as_prompt
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.reasoning import OPEN

DEFAULT_MAX_TOKENS = 1024


class _Completion:
    """Generates the response to one chat request. The constructor raises UserError if invalid."""

    def __init__(
        self, body: ChatRequest, prompt: Text, queue: GenerationQueue, name: str, limit: int
    ) -> None:
        self.queue, self.sends_usage = queue, body.stream_options.include_usage
        self.header = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": name,
        }
        vocab_size = queue.engine.model.architecture.vocab_size
        self.sampling, tools = body.sampling_options(vocab_size), body.tool_definitions()
        self.sampling.check_stops(vocab_size)
        chat_format, prompt = queue.chat_format(self.sampling), with_tools(prompt, tools)
        seed = secrets.randbits(64) if body.seed is None else body.seed % 2**64
        self.request = build_request(chat_format, prompt, (seed, 0), body.n)
        self.reader = ReplyReader(
            chat_format.reply_opening(prompt).lstrip().startswith(OPEN),
            [tool["function"]["name"] for tool in json.loads(tools or "[]")],
            None if body.parallel_tool_calls else 1,
        )
        room, wanted = (limit - len(self.request.tokens)) // body.n, self.sampling.max_new_tokens
        if (wanted or 1) > room:
            raise BadField(
                f"The prompt has {len(self.request.tokens):,} tokens, and with {body.n} x "
                f"{wanted or 1:,} new ones that is over the limit of {limit:,} (--max_tokens).",
                "messages",
                "context_length_exceeded",
            )
        default = THINKING_REPLY_TOKENS if chat_format.thinking else DEFAULT_MAX_TOKENS
        self.request.max_new_tokens = wanted or min(room, default)
        self._streamed: list[dict[str, int]] = [{} for _ in range(body.n)]  # lengths, by field

    async def whole(self) -> dict[str, Any]:
        async for _ in self.queue.generate(self.request, self.sampling, is_streamed=False):
            pass
        choices = [
            {"index": index, "message": message, "finish_reason": reason}
            for index, (message, reason) in enumerate(
                map(self.reader.message, self.request.replies)
            )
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
        """Yields the response's chunks. Tool calls come last, once they are known to be valid."""
        for index in range(len(self.request.replies)):
            yield self._chunk(index, {"role": "assistant", "content": ""})
        updates = self.queue.generate(self.request, self.sampling, is_streamed=True)
        async with aclosing(updates):
            async for texts in updates:
                for index, text in enumerate(texts):
                    if delta := self._not_yet_streamed(index, self.reader.settled_fields(text)):
                        yield self._chunk(index, delta)
        for index, (message, reason) in enumerate(map(self.reader.message, self.request.replies)):
            if delta := self._not_yet_streamed(index, message):
                yield self._chunk(index, delta)
            for number, call in enumerate(message.get("tool_calls", ())):
                yield self._chunk(index, {"tool_calls": [{"index": number} | call]})
            yield self._chunk(index, {}, reason)
        if self.sends_usage:
            yield self._event(choices=[], usage=self._usage())
        yield "data: [DONE]\n\n"

    def _not_yet_streamed(self, index: int, message: Mapping[str, Any]) -> dict[str, str]:
        """Returns the new end of each of a message's texts, and counts it as streamed."""
        delta, lengths = {}, self._streamed[index]
        for field in ("reasoning_content", "content"):
            text = message.get(field) or ""
            if piece := text[lengths.get(field, 0) :]:
                delta[field], lengths[field] = piece, len(text)
        return delta

    def _usage(self) -> dict[str, int]:
        read, new = len(self.request.tokens), sum(len(x.token_ids) for x in self.request.replies)
        return {"prompt_tokens": read, "completion_tokens": new, "total_tokens": read + new}

    def _chunk(self, index: int, delta: Mapping[str, Any], reason: str | None = None) -> str:
        return self._event(choices=[{"index": index, "delta": delta, "finish_reason": reason}])

    def _event(self, **fields: Any) -> str:
        return f"data: {json.dumps(self.header | {'object': 'chat.completion.chunk'} | fields)}\n\n"


def chat_routes(queue: GenerationQueue, name: str, max_tokens: int) -> APIRouter:
    """Returns a router with `/v1/chat/completions`, whose responses call the model `name`."""
    router, intake = APIRouter(), ImageIntake(queue.engine.model, max_tokens)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest) -> Response:
        (asked,) = await intake.shrink(
            [Record(await asyncio.to_thread(as_prompt, body.messages), ())]
        )
        completion = await asyncio.to_thread(
            _Completion, body, asked.prompt, queue, name, max_tokens
        )
        if body.stream:
            return StreamingResponse(completion.events(), media_type="text/event-stream")
        return JSONResponse(await completion.whole())

    return router

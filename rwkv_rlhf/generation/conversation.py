"""A multi-turn chat, whose earlier turns are reused from the engine's prefix cache."""

from collections.abc import Callable, Generator

import numpy as np

from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Episode, Reply, Request
from rwkv_rlhf.generation.text_generation import build_request, finished_requests, stream_text
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.message_formats import with_tools
from rwkv_rlhf.text.messages import as_messages
from rwkv_rlhf.tools import Toolset

Scorer = Callable[[Request], list[float]]


class Conversation:
    """Holds a chat's history, and generates the model's next reply.

    A model that was trained on plain text is given the text so far to continue, without roles.
    """

    def __init__(
        self,
        engine: Engine,
        options: SamplingOptions,
        system: str,
        seed: int,
        tools: object = None,
        toolset: Toolset | None = None,
    ) -> None:
        """Starts a chat.

        `tools` are only definitions, whose calls the user answers. The calls to the tools in
        `toolset` are run automatically.
        """
        self.engine, self.options, self.seed, self.toolset = engine, options, seed, toolset
        self.chat_format = engine.model.chat_format
        opening = with_tools((Message("system", system),) if system else (), tools)
        self.turns = list(as_messages(opening, "system"))

    def stream_reply(self, message: Message) -> Generator[str, None, None]:
        """Adds the message to the chat, and yields the reply in pieces.

        If the caller stops early, the text yielded so far is kept as the assistant's turn.
        """
        request, said = self._ask(message, 1), ""
        try:
            for piece in stream_text(
                self.engine, request, self.options, self.chat_format, self.toolset
            ):
                said += piece
                yield piece
        finally:
            self._remember(request.replies[0], said)

    def best_reply(self, message: Message, samples: int, judge: Scorer) -> str:
        """Samples `samples` replies, and keeps and returns the one that `judge` scores highest."""
        request, best = self._ask(message, samples), Reply()
        try:
            (request,) = finished_requests(
                self.engine, [request], self.options, self.chat_format, self.toolset
            )
            scores = np.nan_to_num(judge(request), nan=-np.inf)
            best = request.replies[int(scores.argmax())]
        finally:
            self._remember(best, best.text)
        return "\n".join(best.transcript) if isinstance(best, Episode) else best.text

    def _remember(self, reply: Reply, said: str) -> None:
        if not isinstance(reply, Episode):
            self.turns.append(Message("assistant", said))
            return
        self.turns = [*as_messages(reply.prompt, "user"), *reply.turns]
        if not reply.finish_reason and self.turns[-1].role != "assistant":  # interrupted mid-turn
            unfinished = said.removeprefix("\n".join(reply.transcript)).strip()
            self.turns.append(Message("assistant", unfinished))

    def _ask(self, message: Message, samples: int) -> Request:
        self.turns.append(message)
        prompt: Text = tuple(self.turns)
        if not self.chat_format.is_chat and not any(turn.images for turn in self.turns):
            prompt = "".join(turn.content for turn in self.turns)
        return build_request(self.chat_format, prompt, (self.seed, len(self.turns)), samples)

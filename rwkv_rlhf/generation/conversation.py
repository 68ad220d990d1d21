"""A chat that carries the model's state from turn to turn."""

import math
from collections.abc import Callable, Generator

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.sampler import Prefill, Reply, Sampler
from rwkv_rlhf.packing import TokenKind, span
from rwkv_rlhf.text import Message, Text
from rwkv_rlhf.text.messages import as_messages
from rwkv_rlhf.text.parsing import with_tools

Scorer = Callable[[Text, list[str], list[Reply]], list[float]]


class Conversation:
    """A model that was trained on plain text is given each line to continue."""

    def __init__(self, sampler: Sampler, system: str, seed: int, tools: object = None) -> None:
        self.sampler, self.seed = sampler, seed
        self.is_chat = sampler.model.chat_format.is_chat
        opening = with_tools((Message("system", system),) if system else (), tools)
        self.turns = list(as_messages(opening, "system"))
        self._prefilled: list[int] = []
        self._context: Prefill | None = None

    def stream_reply(self, message: Message) -> Generator[str, None, None]:
        """Yields the reply in pieces. If it is broken off, what was yielded counts as said."""
        self.turns.append(message)
        steps = self.sampler.stream(self._prefill_new_tokens(), [(self.seed, len(self.turns))])
        opening, said, text = self.sampler.model.chat_format.reply_opening(self._prompt()), "", ""
        try:
            for (reply,) in steps:
                if math.isnan(reply.log_probs[-1]):
                    raise UserError("The model's outputs are not finite: its weights are ruined.")
                text = opening + self.sampler.decode(reply)
                text, certain = map(self._trimmed, (text, self._without_partial_end(text)))
                if piece := certain[len(said) :]:
                    said += piece
                    yield piece
            rest, said = text[len(said) :], text
            yield rest
        finally:
            self.turns.append(Message("assistant", said))

    def best_reply(self, message: Message, samples: int, judge: Scorer) -> str:
        """The reply that the judge scores highest."""
        self.turns.append(message)
        said = ""
        try:
            *_, replies = self.sampler.stream(
                self._prefill_new_tokens(), [(self.seed, len(self.turns))], samples
            )
            texts = [self.sampler.reply_text(self._prompt(), reply) for reply in replies]
            scores = judge(self._prompt(), texts, replies)
            said = texts[scores.index(max(scores))]
        finally:
            self.turns.append(Message("assistant", said))
        return said

    def _trimmed(self, text: str) -> str:
        return text.strip() if self.is_chat else text

    def _prompt(self) -> Text:
        return tuple(self.turns) if self.is_chat else "".join(turn.content for turn in self.turns)

    def _prefill_new_tokens(self) -> Prefill:
        """Reads only what is new: the last reply as the template shows it, and the user's turn."""
        tokens = self.sampler.model.chat_format.encode_prompt(self._prompt(), self.is_chat)
        known = self._context if tokens[:-1][: len(self._prefilled)] == self._prefilled else None
        new = span(tokens[len(self._prefilled) if known else 0 :], TokenKind.PROMPT)
        self._context, self._prefilled = self.sampler.prefill([new], known and known.state), tokens
        return self._context

    def _without_partial_end(self, text: str) -> str:
        """Without an end that may yet turn out to be a whole character, or a stop."""
        text = text.rstrip("\ufffd")
        starts = [stop[:length] for stop in self.sampler.stops for length in range(len(stop))]
        return text[
            : len(text) - max((len(start) for start in starts if text.endswith(start)), default=0)
        ]

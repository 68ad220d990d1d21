"""Reads each prompt once, forks its state to its samples, and steps them until they stop."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.sampling import sample_token
from rwkv_rlhf.models import Backbone, State
from rwkv_rlhf.options.online import SamplingOptions
from rwkv_rlhf.packing import Span, pack, pack_rows, pack_segments
from rwkv_rlhf.text import Text


class Prefill(NamedTuple):
    """All that the model knows of some texts, a row for each."""

    hidden: Tensor
    state: State


@dataclass
class Reply:
    """One sampled completion."""

    tokens: list[int] = field(default_factory=list)  # the stop included
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False


class Sampler:
    """Generates replies from a model, with its chat format's stops and the options'."""

    def __init__(
        self,
        model: Backbone,
        options: SamplingOptions,
        top_p: float = 1.0,
        top_k: int | None = None,
    ) -> None:
        self.model, self.options, self.top_p, self.top_k = model, options, top_p, top_k
        self.stops = [*model.chat_format.stop_strings, *options.stop]
        self.stop_tokens = {*model.chat_format.stop_tokens, *options.stop_tokens}
        if not all(self.stops):
            raise UserError("sampling.stop cannot hold an empty text.")
        if not all(0 <= token < model.architecture.vocab_size for token in self.stop_tokens):
            raise UserError(
                f"sampling.stop_tokens must be ids below {model.architecture.vocab_size:,}."
            )
        # A stop is at most a token a byte. The rest allows for ids that decode to nothing.
        self._tail = 2 * max((len(stop.encode()) for stop in self.stops), default=0)

    def sample(
        self,
        prompts: Sequence[Span],
        seeds: Sequence[Sequence[int]],
        samples: int = 1,
        any_rank: Callable[[bool], bool] = bool,
    ) -> list[list[Reply]]:
        """The replies to each prompt, which depend on that prompt and its seed alone."""
        (replies,) = deque(self.stream(self.prefill(prompts), seeds, samples, any_rank), maxlen=1)
        return [replies[start : start + samples] for start in range(0, len(replies), samples)]

    @torch.no_grad()
    def prefill(self, prompts: Sequence[Span], state: State | None = None) -> Prefill:
        """Computes the prompts in one packed batch, each going on from its row of any `state`."""
        batch = pack(prompts) if state is None else pack_segments(prompts, [-1] * len(prompts))
        batch = batch.to(self.model.device)
        hidden, states = self.model.hidden_states(batch, state)
        return Prefill(hidden[batch.ends], self.model.select_states(states, batch.leaves))

    @torch.no_grad()
    def stream(
        self,
        context: Prefill,
        seeds: Sequence[Sequence[int]],
        samples: int = 1,
        any_rank: Callable[[bool], bool] = bool,
    ) -> Iterator[list[Reply]]:
        """Yields the replies after each token.

        Ranks that share a sharded model must call it equally often. They pass an `any_rank` that
        tells whether its argument is true on any rank.
        """
        options, device = self.options, self.model.device
        shape = (samples, options.max_new_tokens)
        drawn = [np.random.default_rng(seed).random(shape, np.float32) for seed in seeds]
        uniforms = torch.from_numpy(np.concatenate(drawn)).to(device)
        replies = [Reply() for _ in uniforms]
        running = list(range(len(replies)))

        rows = torch.arange(len(seeds), device=device).repeat_interleave(samples)
        logits = self.model.head(context.hidden)[rows]
        state = self.model.select_states(context.state, rows)
        for step in range(options.max_new_tokens):
            tokens, log_probs = sample_token(
                logits, uniforms[:, step], options.temperature, self.top_p, self.top_k
            )
            for index, token, log_prob in zip(
                running, tokens.tolist(), log_probs.tolist(), strict=False
            ):
                self._extend(replies[index], token, log_prob)
            yield replies

            kept = [row for row, index in enumerate(running) if not replies[index].stopped]
            if step + 1 == options.max_new_tokens or not any_rank(bool(kept)):
                return
            if len(kept) < len(running):
                running = [running[row] for row in kept]
                rows = torch.tensor(kept or [0], device=device)  # one idle row keeps the pace
                tokens, uniforms = tokens[rows], uniforms[rows]
                state = self.model.select_states(state, rows)
            hidden, state = self.model.hidden_states(pack_rows(tokens[:, None]), state)
            logits = self.model.head(hidden)

    def decode(self, reply: Reply) -> str:
        """What comes before the stop."""
        ended = bool(reply.tokens) and reply.tokens[-1] in self.stop_tokens
        text = self.model.chat_format.tokenizer.decode(reply.tokens[: -1 if ended else None])
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]

    def reply_text(self, prompt: Text, reply: Reply) -> str:
        """As a reward or a user is shown it: with any prefill, and no spaces around a turn."""
        chat_format, text = self.model.chat_format, self.decode(reply)
        if chat_format.shows_roles(prompt):
            return (chat_format.reply_opening(prompt) + text).strip()
        return text.removeprefix(chat_format.trailing_spaces(prompt))

    def _extend(self, reply: Reply, token: int, log_prob: float) -> None:
        reply.tokens.append(token)
        reply.log_probs.append(log_prob)
        # Matched as text, since the tokens of a stop depend on what comes before it.
        tail = (
            self.model.chat_format.tokenizer.decode(reply.tokens[-self._tail :])
            if self.stops
            else ""
        )
        reply.stopped = token in self.stop_tokens or any(stop in tail for stop in self.stops)

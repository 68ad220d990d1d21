"""Turns prompts into text replies, for everything that generates outside of training."""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.detokenizer import Detokenizer
from rwkv_rlhf.generation.decoding.engine import Engine
from rwkv_rlhf.generation.decoding.requests import Episode, Request, sample_seeds
from rwkv_rlhf.generation.episodes import EpisodeRunner, run_requests
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.text import ChatFormat, Text
from rwkv_rlhf.tools import Toolset


def build_request(
    chat_format: ChatFormat,
    prompt: Text,
    seed: Sequence[int],
    samples: int = 1,
    columns: Mapping[str, Any] | None = None,
) -> Request:
    """Tokenises a prompt into a request for `samples` replies, whose seeds derive from `seed`."""
    tokens = chat_format.encode_prompt(prompt, chat_format.shows_roles(prompt))
    return Request(tokens, sample_seeds(seed, samples), prompt, columns=columns)


def finished_requests(
    engine: Engine,
    requests: Iterable[Request],
    options: SamplingOptions,
    chat_format: ChatFormat,
    toolset: Toolset | None = None,
) -> Iterator[Request]:
    """Generates replies, and yields each request as soon as all its replies are finished."""
    for finished in run_requests(engine, requests, options, chat_format, toolset):
        for request in finished:
            _check_finite(request)
            yield request


def generate_replies(
    engine: Engine,
    requests: Sequence[Request],
    options: SamplingOptions,
    chat_format: ChatFormat,
    toolset: Toolset | None = None,
) -> None:
    """Generates all replies into the requests' `replies`, and shows a progress bar."""
    finished = finished_requests(engine, requests, options, chat_format, toolset)
    for _ in console.progress("Generating", "prompts", len(requests), finished):
        pass


def stream_text(
    engine: Engine,
    request: Request,
    options: SamplingOptions,
    chat_format: ChatFormat,
    toolset: Toolset | None = None,
) -> Generator[str, None, None]:
    """Yields the text of the request's single reply in pieces that no later token can change.

    With a toolset, the episode's other turns are yielded too, each starting on a new line.
    """
    detokenizer, shown = Detokenizer(chat_format, options), 0
    runner = EpisodeRunner(engine, toolset, options, chat_format) if toolset else None
    for finished in (
        runner.run([request]) if runner else engine.run([request], options, chat_format)
    ):
        (reply,) = request.replies
        _check_finite(request)
        lines = list(reply.transcript) if isinstance(reply, Episode) else []
        for turn in runner.decoding if runner else [] if finished else [request]:
            lines.append(detokenizer.settled_text(turn.prompt, turn.replies[0].token_ids))
        text = "\n".join(lines) if lines else reply.text
        if piece := text[shown:]:
            shown = len(text)
            yield piece


def _check_finite(request: Request) -> None:
    if any(math.isnan(value) for reply in request.replies for value in reply.log_probs[-1:]):
        raise UserError(
            "The model's outputs are not finite: its weights are corrupt, or overflow in float16."
        )

"""From prompts to replies as text, for all that generates outside training."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.detokenizer import Detokenizer
from rwkv_rlhf.generation.engine import Engine
from rwkv_rlhf.generation.requests import Request, sample_seeds
from rwkv_rlhf.options.generation import SamplingOptions
from rwkv_rlhf.text import ChatFormat, Text


def build_request(
    chat_format: ChatFormat, prompt: Text, seed: Sequence[int], samples: int = 1
) -> Request:
    """`seed` is the prompt's own."""
    tokens = chat_format.encode_prompt(prompt, chat_format.shows_roles(prompt))
    return Request(tokens, sample_seeds(seed, samples), prompt)


def finished_requests(
    engine: Engine, requests: Iterable[Request], options: SamplingOptions, chat_format: ChatFormat
) -> Iterator[Request]:
    """Each as soon as it has all its replies."""
    for finished in engine.run(requests, options, chat_format):
        for request in finished:
            _check_finite(request)
            yield request


def generate_replies(
    engine: Engine, requests: Sequence[Request], options: SamplingOptions, chat_format: ChatFormat
) -> None:
    """Fills in all their replies, with a progress bar."""
    finished = finished_requests(engine, requests, options, chat_format)
    for _ in console.progress("Generating", "prompts", len(requests), finished):
        pass


def stream_text(
    engine: Engine, request: Request, options: SamplingOptions, chat_format: ChatFormat
) -> Generator[str, None, None]:
    """The text of the request's one reply, in pieces that no later token takes back."""
    detokenizer = Detokenizer(chat_format, options)
    (reply,), shown = request.replies, 0
    for finished in engine.run([request], options, chat_format):
        _check_finite(request)
        text = reply.text if finished else detokenizer.settled_text(request.prompt, reply.token_ids)
        if piece := text[shown:]:
            shown = len(text)
            yield piece


def _check_finite(request: Request) -> None:
    if any(math.isnan(reply.log_probs[-1]) for reply in request.replies):
        raise UserError(
            "The model's outputs are not finite: its weights are ruined, or overflow in float16."
        )

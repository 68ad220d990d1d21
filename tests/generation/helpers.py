from dataclasses import replace

import torch

from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding import decoder
from rwkv_rlhf.generation.decoding.requests import sample_seeds
from rwkv_rlhf.options.generation import EngineOptions, InferenceSamplingOptions

PROMPTS = [[0, *text] for text in (b"a long prompt", b"", b"hi")]
UNEVEN = InferenceSamplingOptions(max_new_tokens=20, stop_tokens=list(range(30)))


def engine_of(model, slots=64, steps=1):
    """With several `steps` between two checks, it also checks a round late, as on a GPU."""
    engine = Engine(model, EngineOptions(slots=slots))
    engine.steps_between_checks, engine.checks_a_round_late = steps, steps > 1
    return engine


def generated(engine, prompts=PROMPTS, options=UNEVEN, samples=4, **fields):
    requests = [
        Request(prompt, sample_seeds([index], samples), **fields)
        for index, prompt in enumerate(prompts)
    ]
    engine.generate(requests, options)
    return requests


def tokens_of(requests):
    return [[reply.token_ids for reply in request.replies] for request in requests]


def as_chat(model):
    model.chat_format = replace(model.chat_format, template="chat")
    return model


def without_the_end_token(model):
    """So that each reply has the length that it is given."""

    def forbid(head, hidden, logits):
        logits[:, 0] = -torch.inf

    model.head.register_forward_hook(forbid)
    return model


def script(monkeypatch, tokens):
    """Makes the model say these tokens, and then the letter x."""
    rest = iter(tokens)
    monkeypatch.setattr(
        decoder, "sample_token", lambda *_: (torch.tensor([next(rest, 120)]), torch.zeros(1))
    )

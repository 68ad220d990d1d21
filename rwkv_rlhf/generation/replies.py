"""Converts a finished request to text for a reward, and to tokens for a loss."""

from dataclasses import replace

import numpy as np

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.generation.decoding.requests import Episode, Reply, Request
from rwkv_rlhf.packing import TokenKind, shared_length, span
from rwkv_rlhf.text.messages import as_messages, without_prefill
from rwkv_rlhf.text.reasoning import split_reasoning
from rwkv_rlhf.text.templates.renderer import turn_without_reasoning


def as_record(request: Request) -> Record:
    """Returns the prompt and the whole replies, with any prefill and all turns of an episode."""
    episodes = [reply for reply in request.replies if isinstance(reply, Episode)]
    if not episodes:
        return Record(without_prefill(request.prompt), tuple(request.texts))
    prompts = [as_messages(without_prefill(episode.prompt), "user") for episode in episodes]
    shared = len(prompts[0])
    while any(prompt[:shared] != prompts[0][:shared] for prompt in prompts):
        shared -= 1  # the environment gave each episode its own question
    pairs = zip(prompts, episodes, strict=True)
    return Record(prompts[0][:shared], tuple(x[shared:] + each.turns for x, each in pairs))


def as_example(request: Request) -> Example:
    """Returns the tokens of the prompt and the replies. Only sampled tokens carry a loss."""
    prompts, responses = [], []
    for reply in request.replies:
        episode = reply if isinstance(reply, Episode) else None
        prompts.append(span(episode.prompt_tokens if episode else request.tokens, TokenKind.PROMPT))
        is_sampled = episode.loss_mask if episode else True
        kinds = np.where(is_sampled, TokenKind.RESPONSE, TokenKind.PROMPT)
        responses.append(span(reply.token_ids, kinds))
    shared = min(shared_length(prompts[0], prompt) for prompt in prompts)
    rests = (np.concatenate([x[shared:], y]) for x, y in zip(prompts, responses, strict=True))
    return Example(prompts[0][:shared], tuple(rests), images=request.images)


def without_reasoning(request: Request) -> Request:
    """Returns a copy whose replies hold only their answers. Unfinished reasoning has no answer."""

    def stripped(reply: Reply) -> Reply:
        reply = replace(reply, text=split_reasoning(reply.text)[1])
        if isinstance(reply, Episode):
            reply.turns = tuple(map(turn_without_reasoning, reply.turns))
        return reply

    return replace(request, replies=list(map(stripped, request.replies)))

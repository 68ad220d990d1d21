"""A prompt with its replies, as text for a reward and as tokens for a loss."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.generation import Episode, Reply
from rwkv_rlhf.packing import TokenKind, shared_length, span
from rwkv_rlhf.text.image_marks import images_by_digest
from rwkv_rlhf.text.messages import as_messages, without_prefill
from rwkv_rlhf.text.reasoning import split_reasoning
from rwkv_rlhf.text.templates.renderer import turn_without_reasoning


class Group(NamedTuple):
    """A prompt's replies, as a source of reward is given them."""

    record: Record
    replies: list[Reply]
    prompt_tokens: Sequence[int] = ()

    @property
    def texts(self) -> list[str]:
        """Of the replies. An episode's is the model's last turn."""
        return [reply.text for reply in self.replies]

    def as_record(self) -> Record:
        """The prompt, and each reply whole: it holds the prefill, and an episode all its turns."""
        episodes = [reply for reply in self.replies if isinstance(reply, Episode)]
        if not episodes:
            return Record(without_prefill(self.record.prompt), tuple(self.texts))
        prompts = [as_messages(without_prefill(episode.prompt), "user") for episode in episodes]
        shared = len(prompts[0])
        while any(prompt[:shared] != prompts[0][:shared] for prompt in prompts):
            shared -= 1  # the environment gave each its own question
        pairs = zip(prompts, episodes, strict=True)
        return Record(prompts[0][:shared], tuple(x[shared:] + each.turns for x, each in pairs))

    def as_example(self) -> Example:
        """Only the tokens that the policy sampled are of the kind that carries loss."""
        prompts, responses = [], []
        for reply in self.replies:
            episode = reply if isinstance(reply, Episode) else None
            prompts.append(span((episode or self).prompt_tokens, TokenKind.PROMPT))
            is_sampled = episode.loss_mask if episode else True
            kinds = np.where(is_sampled, TokenKind.RESPONSE, TokenKind.PROMPT)
            responses.append(span(reply.token_ids, kinds))
        shared = min(shared_length(prompts[0], prompt) for prompt in prompts)
        rests = (np.concatenate([x[shared:], y]) for x, y in zip(prompts, responses, strict=True))
        return Example(
            prompts[0][:shared], tuple(rests), images=images_by_digest(self.record.prompt)
        )


def without_reasoning(group: Group) -> Group:
    """A reply that never ends its reasoning has no answer."""

    def stripped(reply: Reply) -> Reply:
        reply = replace(reply, text=split_reasoning(reply.text)[1])
        if isinstance(reply, Episode):
            reply.turns = tuple(map(turn_without_reasoning, reply.turns))
        return reply

    return group._replace(replies=list(map(stripped, group.replies)))

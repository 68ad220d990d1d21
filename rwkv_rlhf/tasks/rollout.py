"""The replies of one iteration, and what is known of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.packing import TokenKind, span


class Group(NamedTuple):
    """A prompt's replies, as a source of reward is given them."""

    record: Record
    texts: list[str]
    replies: list[Reply]


Reward = Callable[[Sequence[Group]], dict[str, list[float]]]
"""`score`, and any parts of it by name, for each reply of each group. Raises RewardError."""


@dataclass
class Rollout:
    """Every rank holds all of it, on its CPU. So nothing learned depends on who sampled what."""

    examples: list[Example]  # each prompt, with its replies as the responses
    groups: list[Group]
    mask: Tensor  # [prompts, samples, time]
    stopped: Tensor  # [prompts, samples]
    scores: dict[str, Tensor] = field(default_factory=dict)  # each [prompts, samples]
    per_token: dict[str, Tensor] = field(default_factory=dict)  # each as the mask

    @classmethod
    def of(cls, prompts: Sequence[Example], groups: list[Group]) -> "Rollout":
        examples = [
            prompt._replace(
                responses=tuple(span(x.tokens, TokenKind.RESPONSE) for x in group.replies)
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        lengths = torch.tensor([[len(x.tokens) for x in group.replies] for group in groups])
        mask = torch.arange(int(lengths.max())) < lengths[..., None]
        stopped = torch.tensor([[x.stopped for x in group.replies] for group in groups])
        rollout = cls(examples, groups, mask, stopped)
        sampled = [value for group in groups for x in group.replies for value in x.log_probs]
        rollout.put("sampled", list(range(len(groups))), torch.tensor(sampled))
        return rollout

    @property
    def log_ratio(self) -> Tensor:
        """Summed over a reply, it is an unbiased estimate of the KL from the reference."""
        return self.per_token["log_probs"] - self.per_token["reference"]

    def take(self, name: str, prompts: list[int]) -> Tensor:
        """Flat, as a pass over those prompts gives its tokens."""
        return self.per_token[name][prompts][self.mask[prompts]]

    def put(self, name: str, prompts: list[int], flat: Tensor) -> None:
        """It adds, so that the zeros of an idle pass erase nothing."""
        table = self.per_token.setdefault(name, torch.zeros(self.mask.shape))
        mask = self.mask[prompts]
        table[prompts] += torch.zeros(mask.shape).masked_scatter(mask, flat.float().cpu())

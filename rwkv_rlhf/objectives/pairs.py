"""All comparisons within some examples, as indices into their responses."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.objectives.preference import pairwise_accuracy


class Pairs:
    def __init__(self, examples: Sequence[Example], margin: float, device: torch.device) -> None:
        places, labels, start = [], [], 0
        for number, example in enumerate(examples):
            for i, j, chance in example.comparisons():
                places.append((number, start + i, start + j))
                labels.append((chance, (margin + example.margin) * (chance > 0.5)))
            start += len(example.responses)
        self.count = len(examples)
        self.example, self.better, self.worse = torch.tensor(places, device=device).T
        self.probability, self.margin = torch.tensor(labels, device=device).T

    def means(self, values: Tensor, counted: Tensor | None = None) -> Tensor:
        """[pairs, ...] -> [examples, ...], so that a long ranking weighs as much as a pair."""
        member = self.example == torch.arange(self.count, device=values.device)[:, None]
        member = member if counted is None else member & counted
        with torch.autocast(values.device.type, enabled=False):
            return torch.matmul((member / member.sum(1, keepdim=True))[member.any(1)], values)

    def judge(self, rewards: Tensor) -> dict[str, Tensor]:
        """For each example that is not all ties."""
        better, worse = rewards.detach()[self.better], rewards.detach()[self.worse]
        decided = self.probability > 0.5
        return {
            "accuracy": self.means(pairwise_accuracy(better, worse), decided),
            "margin": self.means(better - worse, decided),
        }

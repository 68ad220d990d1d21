"""All comparisons within some examples, as indices into their responses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.objectives.preference import pairwise_accuracy


class Pairs:
    """`example`, `chosen`, `rejected`, `probability` and `margin` are each [pairs]."""

    def __init__(self, examples: Sequence[Example], margin: float, device: torch.device) -> None:
        places, labels, start = [], [], 0
        for number, example in enumerate(examples):
            for i, j, chance in example.comparisons():
                places.append((number, start + i, start + j))
                labels.append((chance, margin + example.margin if chance > 0.5 else 0.0))
            start += len(example.responses)
        self.count = len(examples)
        self.example, self.chosen, self.rejected = torch.tensor(places, device=device).T
        self.probability, self.margin = torch.tensor(labels, device=device).T

    def mean_per_example(self, values: Tensor, mask: Tensor | None = None) -> Tensor:
        """[pairs, ...] -> [examples, ...], so that a long ranking weighs as much as a pair."""
        member = self.example == torch.arange(self.count, device=values.device)[:, None]
        member = member if mask is None else member & mask
        with torch.autocast(values.device.type, enabled=False):
            return torch.matmul((member / member.sum(1, keepdim=True))[member.any(1)], values)

    def expected_loss(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[pairs]: `loss(winner indices, loser indices)`, with both orders mixed by the label."""
        reversed_loss = loss(self.rejected, self.chosen)
        probability = self.probability.to(reversed_loss).view(-1, *[1] * (reversed_loss.ndim - 1))
        return reversed_loss.lerp(loss(self.chosen, self.rejected), probability)

    def accuracy_and_margin(self, rewards: Tensor) -> dict[str, Tensor]:
        """From [responses]; a value for each example that is not all ties."""
        chosen, rejected = rewards.detach()[self.chosen], rewards.detach()[self.rejected]
        decided = self.probability > 0.5
        return {
            "accuracy": self.mean_per_example(pairwise_accuracy(chosen, rejected), decided),
            "margin": self.mean_per_example(chosen - rejected, decided),
        }

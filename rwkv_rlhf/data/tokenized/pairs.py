"""All comparisons within some examples, as indices into their responses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.objectives.preference import pairwise_accuracy


class Pairs:
    """`chosen`, `rejected`, `probability` and `margin` are each [pairs]."""

    def __init__(self, examples: Sequence[Example], margin: float, device: torch.device) -> None:
        places, labels, start = [], [], 0
        for number, example in enumerate(examples):
            for i, j, chance in example.comparisons():
                places.append((number, start + i, start + j))
                labels.append((chance, margin + example.margin if chance > 0.5 else 0.0))
            start += len(example.responses)
        example, chosen, rejected = torch.tensor(places).T
        probability, margins = torch.tensor(labels).T
        self.chosen, self.rejected, self.probability, self.margin = (
            column.to(device, non_blocking=True)
            for column in (chosen, rejected, probability, margins)
        )
        decided = (probability > 0.5).nonzero()[:, 0]
        self._decided = decided.to(device, non_blocking=True)
        self._all_mean, self._decided_mean = (
            _GroupMean(example, device),
            _GroupMean(example[decided], device),
        )

    def mean_per_example(self, values: Tensor) -> Tensor:
        """[pairs, ...] -> [examples, ...], so that a long ranking weighs as much as a pair."""
        return self._all_mean(values)

    def expected_loss(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """[pairs]: `loss(winner indices, loser indices)`, with both orders mixed by the label."""
        reversed_loss = loss(self.rejected, self.chosen)
        probability = self.probability.to(reversed_loss).view(-1, *[1] * (reversed_loss.ndim - 1))
        return reversed_loss.lerp(loss(self.chosen, self.rejected), probability)

    def accuracy_and_margin(self, rewards: Tensor) -> dict[str, Tensor]:
        """From [responses]; a value for each example that is not all ties."""
        chosen, rejected = (
            rewards.detach()[side[self._decided]] for side in (self.chosen, self.rejected)
        )
        return {
            "accuracy": self._decided_mean(pairwise_accuracy(chosen, rejected)),
            "margin": self._decided_mean(chosen - rejected),
        }


class _GroupMean:
    """Averages the rows that have one label. The host finds them, so the device never waits."""

    def __init__(self, labels: Tensor, device: torch.device) -> None:
        _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
        self.groups: Tensor = groups.to(device, non_blocking=True)
        self.sizes: Tensor = sizes.to(device, non_blocking=True)

    def __call__(self, values: Tensor) -> Tensor:
        sums: Tensor = values.new_zeros(len(self.sizes), *values.shape[1:]).index_add(
            0, self.groups, values
        )
        return sums / self.sizes.view(-1, *[1] * (values.ndim - 1))

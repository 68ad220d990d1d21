"""Lists the pairwise comparisons in a batch of examples, as indices into their responses."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.objectives.preference import pairwise_accuracy


class Pairs:
    """All pairwise comparisons in a batch of examples, as tensors of shape [pairs].

    `chosen` and `rejected` index the responses of all examples, in order. `probability` is the soft
    label P(chosen is preferred), and `margin` is the margin that the loss asks for.
    """

    def __init__(self, examples: Sequence[Example], margin: float, device: torch.device) -> None:
        places, labels, start = [], [], 0
        for number, example in enumerate(examples):
            for i, j, chance in example.comparisons():
                places.append((number, start + i, start + j))
                labels.append((chance, margin + example.margin if chance > 0.5 else 0.0))
            start += len(example.responses)
        example, chosen, rejected = torch.tensor(places).T
        self.counts: list[int] = example.bincount().tolist()  # of the pairs in each example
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
        """Averages values of shape [pairs, ...] within each example, giving [examples, ...].

        A long ranking then weighs as much as a single pair.
        """
        return self._all_mean(values)

    def expected_loss(self, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Returns p * loss(chosen, rejected) + (1 - p) * loss(rejected, chosen) for each pair.

        p is the soft label. `loss` takes the indices of the winners and of the losers, and returns
        a tensor of shape [pairs, ...].
        """
        reversed_loss = loss(self.rejected, self.chosen)
        probability = self.probability.to(reversed_loss).view(-1, *[1] * (reversed_loss.ndim - 1))
        return reversed_loss.lerp(loss(self.chosen, self.rejected), probability)

    def accuracy_and_margin(self, rewards: Tensor) -> dict[str, Tensor]:
        """Computes the accuracy and the mean reward margin from `rewards` of shape [responses].

        Each result has one value for every example whose responses are not all tied.
        """
        chosen, rejected = (
            rewards.detach()[side[self._decided]] for side in (self.chosen, self.rejected)
        )
        return {
            "accuracy": self._decided_mean(pairwise_accuracy(chosen, rejected)),
            "margin": self._decided_mean(chosen - rejected),
        }


class _GroupMean:
    """Averages the rows of a tensor that share a label.

    The groups are found on the CPU, so that no device synchronisation is needed.
    """

    def __init__(self, labels: Tensor, device: torch.device) -> None:
        _, groups, sizes = labels.unique(return_inverse=True, return_counts=True)
        self.groups: Tensor = groups.to(device, non_blocking=True)
        self.sizes: Tensor = sizes.to(device, non_blocking=True)

    def __call__(self, values: Tensor) -> Tensor:
        sums: Tensor = values.new_zeros(len(self.sizes), *values.shape[1:]).index_add(
            0, self.groups, values
        )
        return sums / self.sizes.view(-1, *[1] * (values.ndim - 1))

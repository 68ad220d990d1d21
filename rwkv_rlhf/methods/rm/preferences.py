"""Trains a reward model on comparisons, with the Bradley-Terry or the Plackett-Luce loss."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.statistics import length_baseline, length_rule, longer_wins
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.data.tokenized.pairs import Pairs
from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.evaluation.report import Proportion
from rwkv_rlhf.methods.rm.base import RewardModuleBase, head_outputs
from rwkv_rlhf.objectives.preference import (
    bradley_terry_loss,
    correlation,
    fit_temperature,
    plackett_luce_loss,
)
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.training.module import MonitoredMetric


class PreferenceModule(RewardModuleBase):
    """Trains a reward model to score chosen responses above rejected ones.

    With several heads (an ensemble), each head trains on its own random half of the records.
    """

    dataset_kind = PREFERENCE
    monitor = MonitoredMetric("val/accuracy", "max")
    val_metric_names = (
        "loss",
        "accuracy",
        "margin",
        "reward",
        "reward_std",
        "longer_wins",
        "length_baseline",
    )
    progress_bar_metrics = ("train/loss", "train/accuracy", "val/accuracy")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "val/accuracy": "Validation accuracy",
        "val/loss": "Validation loss",
        "train/loss": "Training loss",
    }
    custom_loss_arguments = ("chosen_rewards", "rejected_rewards", "margin")

    @cached_property
    def _val_pairs(self) -> dict[int, Tensor]:
        """The margins and labels of this validation's pairs, [2, pairs], by the record's index."""
        return {}

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        options, head_rewards = self.options.rm, head_outputs(self.model, examples)
        rewards, pairs = head_rewards.mean(-1), Pairs(examples, options.margin, self.device)
        chosen, rejected = head_rewards[pairs.chosen], head_rewards[pairs.rejected]
        losses = pairs.mean_per_example(self._pair_losses(head_rewards, pairs))  # [examples, heads]
        if options.ranking == "plackett_luce":
            rankings = head_rewards.split([len(example.responses) for example in examples])
            losses = torch.stack(list(map(self._listwise_loss, examples, rankings, losses)))
        losses = losses + options.centering * pairs.mean_per_example((chosen + rejected).square())
        if self.training and (heads := head_rewards.shape[1]) > 1:
            losses = losses * self.to_device(
                [_bootstrap_weights(example, heads) for example in examples]
            )

        metrics = {"loss": losses.mean(-1), "reward": rewards, **pairs.accuracy_and_margin(rewards)}
        if self.training:
            lengths = [len(response) for example in examples for response in example.responses]
            length_correlation = correlation(rewards, self.to_device(lengths))
            metrics["loss"] = metrics["loss"] + options.length_penalty * length_correlation.square()
            return metrics | {"length_correlation": length_correlation[None]}
        labelled = torch.stack([(chosen - rejected).mean(-1), pairs.probability])
        self._val_pairs.update(zip(indices, labelled.split(pairs.counts, 1), strict=True))
        metrics |= {f"head_{head}": values for head, values in enumerate(head_rewards.T)}
        baseline = [wins for example in examples if (wins := longer_wins(example)) is not None]
        return metrics | {"squared_reward": rewards.square(), "longer_wins": torch.tensor(baseline)}

    def compute_val_metrics(self) -> Metrics:
        metrics = super().compute_val_metrics()
        self.model.head_offsets = [
            metrics.pop(f"val/head_{head}") - self.model.offset
            for head in range(self.model.args.heads)
        ]
        self._calibrate()
        return metrics

    def derive_val_metrics(self, means: Metrics) -> Metrics:
        if "val/longer_wins" not in means:  # every pair is a tie
            return means
        return means | {"val/length_baseline": length_baseline(means["val/longer_wins"])}

    def summary_table(self, history: Sequence[Metrics]) -> list[Sequence[object]]:
        header, *rows = super().summary_table(history)
        last = {name: value for row in history for name, value in row.items()}
        if "val/accuracy" not in last:
            return [header, *rows]
        # The pairs of one chosen response against several are not independent.
        count = len({x.prompt.tobytes() + x.responses[0].tobytes() for x in self.context.data.val})
        interval = Proportion.of([last["val/accuracy"]] * count).interval
        longer = last["val/longer_wins"]
        baseline = (f"Baseline: {length_rule(longer)}", length_baseline(longer))
        temperature = ("Temperature, for probabilities", self.model.temperature)
        return [header, rows[0], ("Its 95% interval", interval), baseline, temperature, *rows[1:]]

    def _calibrate(self) -> None:
        """Fits the model's temperature to the validation pairs of all ranks."""
        own = {index: pairs.tolist() for index, pairs in self._val_pairs.items()}
        self._val_pairs.clear()
        if not self.context.data.val:  # a fit to the training data would make it overconfident
            return
        records = dict(item for of_rank in all_gather_object(own) for item in of_rank.items())
        rows = [
            (margin, label, 1 / len(margins))
            for _, (margins, labels) in sorted(records.items())
            for margin, label in zip(margins, labels, strict=True)
        ]
        self.model.temperature = fit_temperature(*torch.tensor(rows).T)

    def _pair_losses(self, head_rewards: Tensor, pairs: Pairs) -> Tensor:
        """Computes the loss of each pair and head, [pairs, heads], from [responses, heads]."""
        chosen, rejected = head_rewards[pairs.chosen], head_rewards[pairs.rejected]
        margin = pairs.margin[:, None].expand_as(chosen)
        if not (custom_loss := self.custom_loss):
            return bradley_terry_loss(
                chosen, rejected, margin, probability=pairs.probability[:, None]
            )
        return pairs.expected_loss(
            lambda winner, loser: custom_loss(
                chosen_rewards=head_rewards[winner],
                rejected_rewards=head_rewards[loser],
                margin=margin,
            )
        )

    def _listwise_loss(self, example: Example, ranking: Tensor, pairwise_loss: Tensor) -> Tensor:
        has_tie_or_margin = example.ranks or example.margin or self.options.rm.margin
        return (
            pairwise_loss if has_tie_or_margin or len(ranking) == 2 else plackett_luce_loss(ranking)
        )


def _bootstrap_weights(example: Example, heads: int) -> list[int]:
    """Returns each head's loss weight for the example: 0 or 2, the same in every epoch."""
    seed = zlib.crc32(b"".join(part.tobytes() for part in (example.prompt, *example.responses)))
    return (2 * np.random.default_rng(seed).integers(2, size=heads)).tolist()  # type: ignore[no-any-return]

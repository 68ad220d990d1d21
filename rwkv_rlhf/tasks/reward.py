"""Trains a reward model on comparisons."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.objectives.preference import pairwise_loss, wins
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.reward_model import RewardModel
from rwkv_rlhf.tasks.task import Metrics, Plan, SupervisedTask


class RewardTask(SupervisedTask):
    model: RewardModel
    headline = ("train/loss", "train/accuracy", "val/accuracy")
    merit = ("val/accuracy", 1)

    def __init__(self, plan: Plan, model: RewardModel) -> None:
        super().__init__(plan)
        self.model = model

    def measure(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        rewards = _rewards(self.model, examples)
        preferred, alternate = rewards.view(-1, 2).T
        margins = rewards.new_tensor([each.margin for each in examples]) + self.model.args.margin
        measured = {
            "loss": pairwise_loss(preferred, alternate, margins, self.model.args.centering),
            "accuracy": wins(preferred, alternate),
            "margin": preferred - alternate,
            "reward": rewards,
        }
        return measured if self.training else measured | {"reward_square": rewards.square()}

    def most_tokens(self, example: Example) -> int:
        padded = (self.model.args.max_length or 0) - len(example.prompt)
        return len(example.prompt) + sum(max(len(each), padded) for each in example.responses)

    def evaluate(self) -> Metrics:
        if not (metrics := super().evaluate()):
            return metrics
        deviation = math.sqrt(max(metrics.pop("val/reward_square") - metrics["val/reward"] ** 2, 0))
        self.model.offset, self.model.scale = metrics["val/reward"], deviation or 1.0
        lengths = torch.tensor([each.characters for each in self.plan.data.val])
        longer_wins = wins(*lengths.T).mean().item()
        return metrics | {"val/reward_std": deviation, "val/longer_wins": longer_wins}

    def write(self, folder: Path, weights: Weights) -> None:
        self.model.write(folder, weights)

    def read(self, folder: Path) -> RewardModel:
        return RewardModel.mapped(folder)

    def probe(self, model: RewardModel) -> Tensor:
        return _rewards(model, [self.specimen])


def _rewards(model: RewardModel, examples: Sequence[Example]) -> Tensor:
    rewards: Tensor = model(model.pack([model.sequences(each) for each in examples]))
    return rewards

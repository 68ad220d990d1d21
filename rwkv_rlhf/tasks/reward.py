"""Trains a reward model on comparisons."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.statistics import longer_wins
from rwkv_rlhf.models.reward_model import RewardModel
from rwkv_rlhf.objectives.pairs import Pairs
from rwkv_rlhf.objectives.preference import bradley_terry_loss, correlation, plackett_luce_loss
from rwkv_rlhf.options.reward import RewardLossOptions
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.task import Metrics, Plan, SupervisedTask


class RewardTask(SupervisedTask):
    model: RewardModel
    headline = ("train/loss", "train/accuracy", "val/accuracy")
    merit = ("val/accuracy", 1)
    remembered = (*SupervisedTask.remembered, "normalisation")

    def __init__(self, plan: Plan, model: RewardModel, options: RewardLossOptions) -> None:
        super().__init__(plan)
        self.model, self.options = model, options

    @property
    def normalisation(self) -> list[float]:
        return [self.model.offset, self.model.scale, *self.model.head_offsets]

    @normalisation.setter
    def normalisation(self, values: list[float]) -> None:
        self.model.offset, self.model.scale, *self.model.head_offsets = values

    def measure(self, examples: Sequence[Example], indices: Sequence[int]) -> dict[str, Tensor]:
        members, options = _members(self.model, examples), self.options
        rewards, pairs = members.mean(-1), Pairs(examples, options.margin, members.device)
        sides, labels = (members[pairs.better], members[pairs.worse]), pairs.probability[:, None]
        losses = pairs.means(bradley_terry_loss(*sides, pairs.margin[:, None], 0.0, labels))
        if options.ranking == "plackett_luce":
            ranked = members.split([len(each.responses) for each in examples])
            losses = torch.stack(list(map(self._listwise, examples, ranked, losses)))
        losses = losses + options.centering * pairs.means((sides[0] + sides[1]).square())
        if self.training and (heads := members.shape[1]) > 1:
            losses = losses * losses.new_tensor([_bootstrap(each, heads) for each in examples])

        lengths = rewards.new_tensor([len(x) for each in examples for x in each.responses])
        leaning = correlation(rewards, lengths)
        measured = {"loss": losses.mean(-1), "reward": rewards, **pairs.judge(rewards)}
        if self.training:
            measured["loss"] = measured["loss"] + options.length_penalty * leaning.square()
            return measured | {"length_correlation": leaning[None]}
        levels = {f"head_{head}": x for head, x in enumerate(members.T)}
        longer = [x for each in examples if (x := longer_wins(each)) is not None]
        return measured | levels | {"square": rewards.square(), "longer_wins": torch.tensor(longer)}

    def most_tokens(self, example: Example) -> int:
        padded = (self.model.args.max_length or 0) - len(example.prompt)
        return len(example.prompt) + sum(max(len(each), padded) for each in example.responses)

    def evaluate(self) -> Metrics:
        if not (metrics := super().evaluate()):
            return metrics
        mean = metrics["val/reward"]
        deviation = math.sqrt(max(metrics.pop("val/square") - mean**2, 0))
        levels = [metrics.pop(f"val/head_{x}") - mean for x in range(self.model.args.heads)]
        self.normalisation = [mean, deviation or 1.0, *levels]
        return metrics | {"val/reward_std": deviation}

    def write(self, folder: Path, weights: Weights) -> None:
        self.model.write(folder, weights)

    def read(self, folder: Path) -> RewardModel:
        return RewardModel.load_mmap(
            folder, trust_remote_code=True
        )  # any such code has run already

    def probe(self, model: RewardModel) -> Tensor:
        return _members(model, [self.specimen])

    def _listwise(self, example: Example, ranked: Tensor, from_pairs: Tensor) -> Tensor:
        plain = not (example.ranks or example.margin or self.options.margin)
        return plackett_luce_loss(ranked) if plain and len(ranked) > 2 else from_pairs


def _members(model: RewardModel, examples: Sequence[Example]) -> Tensor:
    readout = model.pack([model.sequences(each) for each in examples])
    members: Tensor = model(readout._replace(per_head=True))
    return members


def _bootstrap(example: Example, heads: int) -> list[int]:
    """Each head's weight for it: 0 or 2, and the same in every epoch."""
    seed = zlib.crc32(b"".join(each.tobytes() for each in (example.prompt, *example.responses)))
    return (2 * np.random.default_rng(seed).integers(2, size=heads)).tolist()  # type: ignore[no-any-return]

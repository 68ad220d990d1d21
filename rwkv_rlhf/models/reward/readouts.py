"""What the outputs of a reward model's head mean, for each kind of feedback that it learns from.

outputs -> predictions -> rewards
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.objectives.steps import aggregate_steps
from rwkv_rlhf.options.reward import StepAggregation


@dataclass(frozen=True)
class Readout:
    """Of preferences: each output is the reward by one member of an ensemble."""

    objective: ClassVar[str] = "preferences"

    @property
    def meaning(self) -> str:
        """Equal for heads that can go on from each other."""
        return self.objective

    def count_outputs(self, heads: int) -> int:
        """Of the head."""
        return heads

    def predict(self, outputs: Tensor) -> Tensor:
        """[positions, outputs] -> the same shape."""
        return outputs

    def rewards(self, predictions: Tensor) -> Tensor:
        """[positions, outputs] -> [positions, members]: of a response that ends at each."""
        return predictions

    def details(self, predictions: Sequence[Tensor]) -> dict[str, Any]:
        """What the JSON output adds to those responses' scores."""
        return {}

    def as_stored(self) -> dict[str, Any]:
        """As a model folder holds it. The fields' names are the keys, so never rename one."""
        return {"objective": self.objective, **asdict(self)}


@dataclass(frozen=True)
class Attribute:
    """One thing that is rated. Its statistics are those of the training data."""

    name: str
    mean: float
    std: float
    is_binary: bool
    weight: float = 1.0  # in the reward


@dataclass(frozen=True)
class RatingReadout(Readout):
    """A prediction is the expected rating on its own scale, and the reward their weighted sum."""

    objective: ClassVar[str] = "ratings"
    attributes: tuple[Attribute, ...]
    # Of the predictions on the validation data, so that any weighted sum can be normalised.
    means: Sequence[float] = ()
    covariance: Sequence[Sequence[float]] = ()

    @property
    def names(self) -> list[str]:
        """Of the attributes."""
        return [attribute.name for attribute in self.attributes]

    @property
    def meaning(self) -> str:
        names = (x.name + " (binary)" * x.is_binary for x in self.attributes)
        return f"ratings of {', '.join(names)}"

    def column(self, name: str, like: Tensor) -> Tensor:
        """[attributes]: that field of each, on the device of `like`."""
        values = torch.tensor([getattr(attribute, name) for attribute in self.attributes])
        return values.to(like.device, non_blocking=True)

    def count_outputs(self, heads: int) -> int:
        return len(self.attributes)

    def predict(self, outputs: Tensor) -> Tensor:
        unscaled = outputs * self.column("std", outputs) + self.column("mean", outputs)
        return torch.where(self.column("is_binary", outputs), outputs.sigmoid(), unscaled)

    def rewards(self, predictions: Tensor) -> Tensor:
        return (predictions * self.column("weight", predictions)).sum(-1, keepdim=True)

    def details(self, predictions: Sequence[Tensor]) -> dict[str, Any]:
        columns = torch.cat([torch.empty(0, len(self.names)), *predictions]).T.tolist()
        return {"attributes": dict(zip(self.names, columns, strict=True))}

    def with_weights(self, weights: Mapping[str, float], option: str) -> "RatingReadout":
        """An attribute that they leave out counts for nothing. `option` is named in errors."""
        for name in weights.keys() - self.names:
            raise UserError(
                f"{option} names {name}, and the attributes are: {', '.join(self.names)}."
                f"{did_you_mean(name, self.names)}"
            )
        if not any(weights.values()) or not all(map(math.isfinite, weights.values())):
            raise UserError(f"{option} must be finite, and not all 0.")
        attributes = (replace(x, weight=float(weights.get(x.name, 0))) for x in self.attributes)
        return replace(self, attributes=tuple(attributes))

    def normalization(self) -> tuple[float, float]:
        """The reward's mean and standard deviation on the validation data, or else 0 and 1."""
        if not self.means:
            return 0.0, 1.0
        weights = np.array([attribute.weight for attribute in self.attributes])
        variance = weights @ np.array(self.covariance) @ weights
        return float(weights @ self.means), math.sqrt(max(variance, 0)) or 1.0

    def formula(self) -> str:
        """Of the reward, for a message."""
        terms = (f"{x.weight:g} * {x.name}" for x in self.attributes if x.weight)
        return " + ".join(terms).replace("+ -", "- ")


@dataclass(frozen=True)
class StepReadout(Readout):
    """A prediction is the probability that a step is correct. Positions are of one response."""

    objective: ClassVar[str] = "steps"
    aggregation: StepAggregation

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def rewards(self, predictions: Tensor) -> Tensor:
        return aggregate_steps(predictions[:, 0], self.aggregation)[:, None]

    def details(self, predictions: Sequence[Tensor]) -> dict[str, Any]:
        return {"step_scores": [own[:, 0].tolist() for own in predictions]}


def read_readout(stored: Mapping[str, Any]) -> Readout:
    """From a model folder's reward settings. Release 1 knew only preferences."""
    match stored.get("objective", Readout.objective):
        case Readout.objective:
            return Readout()
        case RatingReadout.objective:
            attributes = tuple(Attribute(**fields) for fields in stored["attributes"])
            return RatingReadout(attributes, stored["means"], stored["covariance"])
        case StepReadout.objective:
            return StepReadout(stored["aggregation"])
        case unknown:
            raise UserError(f"The reward model was trained on {unknown}. Upgrade rwkv_rlhf.")

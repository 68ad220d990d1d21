"""Readouts, which interpret a reward head's outputs for preferences, ratings or step labels.

A readout turns the head's raw outputs into predictions, and the predictions into rewards.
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
    """Interprets the head of a reward model that was trained on preferences.

    Each output is the reward given by one member of an ensemble. Subclasses handle ratings and step
    labels.
    """

    objective: ClassVar[str] = "preferences"

    @property
    def meaning(self) -> str:
        """A description of what the head predicts.

        Training can continue from a saved head only if the two descriptions are equal.
        """
        return self.objective

    def count_outputs(self, heads: int) -> int:
        """Returns the number of outputs that the reward head needs, given the ensemble's size."""
        return heads

    def predict(self, outputs: Tensor) -> Tensor:
        """Converts the head's raw outputs, [positions, outputs], into predictions of that shape."""
        return outputs

    def rewards(self, predictions: Tensor) -> Tensor:
        """Converts predictions, [positions, outputs], into rewards, [positions, members].

        Each row is the reward of a response that ends at that position.
        """
        return predictions

    def mean_reward(self, outputs: Tensor) -> Tensor:
        """Converts the head's raw outputs into the ensemble's mean reward at each position."""
        return self.rewards(self.predict(outputs)).mean(-1)

    def details(self, predictions: Sequence[Tensor]) -> dict[str, Any]:
        """Returns extra fields for the JSON output of scoring, from each response's predictions."""
        return {}

    def as_stored(self) -> dict[str, Any]:
        """Returns the readout as a dict for `config.json`.

        The keys are the field names, so never rename a field.
        """
        return {"objective": self.objective, **asdict(self)}


@dataclass(frozen=True)
class Attribute:
    """A rated quality, such as helpfulness, with its mean and std in the training data."""

    name: str
    mean: float
    std: float
    is_binary: bool
    weight: float = 1.0  # in the reward


@dataclass(frozen=True)
class RatingReadout(Readout):
    """Interprets the head of a reward model that was trained on ratings.

    Each prediction is one attribute's expected rating, on that attribute's own scale. The reward is
    their weighted sum.
    """

    objective: ClassVar[str] = "ratings"
    attributes: tuple[Attribute, ...]
    # Statistics of the predictions on the validation data, for normalising any weighted sum.
    means: Sequence[float] = ()
    covariance: Sequence[Sequence[float]] = ()

    @property
    def names(self) -> list[str]:
        """The names of the rated attributes."""
        return [attribute.name for attribute in self.attributes]

    @property
    def meaning(self) -> str:
        names = (f"{x.name} (binary)" if x.is_binary else x.name for x in self.attributes)
        return f"ratings of {', '.join(names)}"

    def column(self, name: str, like: Tensor) -> Tensor:
        """Returns the field `name` of each attribute, as [attributes] on the device of `like`."""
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
        """Returns a copy whose reward weights the attributes by `weights`.

        An attribute that is not listed gets weight 0. `option` is the option name that error
        messages show.
        """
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
        """Returns the reward's mean and std on the validation data, or (0, 1) if unmeasured."""
        if not self.means:
            return 0.0, 1.0
        weights = np.array([attribute.weight for attribute in self.attributes])
        variance = weights @ np.array(self.covariance) @ weights
        return float(weights @ self.means), math.sqrt(max(variance, 0)) or 1.0

    def formula(self) -> str:
        """Returns the reward's formula as text, such as `1 * helpfulness - 0.5 * verbosity`."""
        terms = (f"{x.weight:g} * {x.name}" for x in self.attributes if x.weight)
        return " + ".join(terms).replace("+ -", "- ")


@dataclass(frozen=True)
class StepReadout(Readout):
    """Interprets the head of a process reward model.

    Each prediction is the probability that a step is correct. The positions passed to `rewards`
    must be the steps of a single response.
    """

    objective: ClassVar[str] = "steps"
    aggregation: StepAggregation

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def rewards(self, predictions: Tensor) -> Tensor:
        return aggregate_steps(predictions[:, 0], self.aggregation)[:, None]

    def details(self, predictions: Sequence[Tensor]) -> dict[str, Any]:
        return {"step_scores": [own[:, 0].tolist() for own in predictions]}


def read_readout(stored: Mapping[str, Any]) -> Readout:
    """Builds the readout that a model folder's reward settings describe.

    Settings with no `objective` mean preferences.
    """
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

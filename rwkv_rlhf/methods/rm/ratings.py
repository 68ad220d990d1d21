"""Trains a reward model on ratings, by regression or, for 0/1 ratings, by classification."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.schemas.kinds import DatasetKind, ratings_kind
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.rm.base import RewardModuleBase, head_outputs
from rwkv_rlhf.methods.rm.model import find_stored_head
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.reward.readouts import Attribute, RatingReadout
from rwkv_rlhf.objectives.ratings import rating_loss
from rwkv_rlhf.rewards.weighted import metric_name
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric


class RatingModule(RewardModuleBase):
    """Trains a reward model to predict a rating for each attribute, such as helpfulness.

    Numeric ratings are standardised for each attribute, and every rating that is present has equal
    weight in the loss.
    """

    monitor = MonitoredMetric("val/loss", "min")
    progress_bar_metrics = ("train/loss", "val/loss")
    summary_labels: ClassVar[Mapping[str, str]] = {}
    custom_loss_arguments = ("logits", "labels")

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        self.model.offset, self.model.scale = self.readout.normalization()  # for this weighting
        self.val_metric_names = names = ["loss", "reward", "reward_std"]
        for attribute in self.readout.attributes:
            kinds = ("rmse", "constant_rmse", *(["accuracy"] if attribute.is_binary else []))
            names += [f"{kind}/{metric_name(attribute.name)}" for kind in kinds]

    @classmethod
    def dataset_kind_for(cls, options: RewardRunOptions) -> DatasetKind:
        return ratings_kind(options.rm.attributes)

    @property
    def readout(self) -> RatingReadout:
        """The reward model's readout, which converts head outputs into ratings and rewards."""
        assert isinstance(self.model.readout, RatingReadout)
        return self.model.readout

    def build_readout(self) -> RatingReadout:
        rm, ratings = self.options.rm, _ratings(self.context.data.train)
        readout = RatingReadout(tuple(map(_measure_attribute, rm.attributes, ratings.T)))
        stored = head.readout if (head := find_stored_head(self.options)) else None
        if isinstance(stored, RatingReadout) and stored.meaning == readout.meaning:
            # Keep the stored attribute scales, since the head's outputs are in those units.
            is_stale = self.context.total_steps > 0
            readout = replace(stored, means=(), covariance=()) if is_stale else stored
        if rm.attribute_weights:
            readout = readout.with_weights(rm.attribute_weights, "rm.attribute_weights")
        counts = (~np.isnan(ratings)).sum(0)
        described = [
            f"{attribute.name} ({count:,}{', binary' * attribute.is_binary})"
            for attribute, count in zip(readout.attributes, counts, strict=True)
        ]
        console.info(f"Ratings: {', '.join(described)}. The reward is {readout.formula()}.")
        _check_binary(readout, _ratings(self.context.data.val))
        return readout

    def count_loss_terms(self, example: Example) -> int:
        return sum(rating is not None for own in example.ratings for rating in own)

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        readout, outputs = self.readout, head_outputs(self.model, examples)
        given = _ratings(examples)
        rows, columns = (
            torch.from_numpy(x).to(self.device, non_blocking=True)
            for x in np.nonzero(~np.isnan(given))
        )
        ratings, is_binary = self.to_device(given.tolist()), readout.column("is_binary", outputs)
        standardized = (ratings - readout.column("mean", outputs)) / readout.column("std", outputs)
        logits, labels = (
            outputs[rows, columns],
            ratings.where(is_binary, standardized)[rows, columns],
        )
        if self.custom_loss:
            losses = self.custom_loss(logits=logits, labels=labels)
        else:
            losses = rating_loss(logits, labels, is_binary[columns])
        if self.training:
            return {"loss": losses}
        return {"loss": losses} | self._validation_metrics(readout.predict(outputs), ratings)

    def compute_val_metrics(self) -> Metrics:
        metrics, indices = super().compute_val_metrics(), range(len(self.readout.attributes))
        means = np.array([metrics.pop(f"val/deviation_{index}") for index in indices])
        products = [metrics.pop(f"val/product_{i}_{j}") for i, j in product(indices, indices)]
        covariance = np.reshape(products, (len(means), -1)) - np.outer(means, means)
        means += [attribute.mean for attribute in self.readout.attributes]
        self._set_statistics(means.tolist(), covariance.tolist())
        return metrics

    def derive_val_metrics(self, means: Metrics) -> Metrics:
        return {name: math.sqrt(x) if "rmse/" in name else x for name, x in means.items()}

    def summary_table(self, history: Sequence[Metrics]) -> list[Sequence[object]]:
        last = {name: value for row in history for name, value in row.items()}
        rows: list[Sequence[object]] = []
        for name in self.readout.names:
            kinds = ("rmse", "constant_rmse", "accuracy")
            rows.append((name, *(last.get(f"val/{x}/{metric_name(name)}", "") for x in kinds)))
        if "val/loss" not in last:
            return [("Result", "Value"), ("Training loss", last.get("train/loss", ""))]
        return [("Attribute", "Validation RMSE", "Baseline: the mean", "Accuracy"), *rows]

    def fixed_on_resume(self) -> dict[str, Any]:
        return super().fixed_on_resume() | {"rm.attributes": self.readout.names}

    def training_state(self) -> dict[str, Any]:
        statistics = {"means": self.readout.means, "covariance": self.readout.covariance}
        return super().training_state() | {"rating_statistics": statistics}

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        super().load_training_state(state)
        self._set_statistics(**state["rating_statistics"])

    def _set_statistics(self, means: list[float], covariance: list[list[float]]) -> None:
        self.model.readout = replace(self.readout, means=means, covariance=covariance)
        self.model.offset, self.model.scale = self.readout.normalization()

    def _validation_metrics(self, predictions: Tensor, ratings: Tensor) -> dict[str, Tensor]:
        """Computes unreduced validation metrics from two [responses, attributes] tensors.

        The RMSE entries hold squared errors, and `derive_val_metrics` takes the root of their
        mean.
        """
        rewards = self.readout.rewards(predictions)
        metrics = {"reward": rewards, "squared_reward": rewards.square()}
        # Centre the predictions, so that the sums for the covariance do not lose precision.
        deviations = predictions - self.readout.column("mean", predictions)
        for index, attribute in enumerate(self.readout.attributes):
            name, is_given = metric_name(attribute.name), ~ratings[:, index].isnan()
            predicted, rated = predictions[is_given, index], ratings[is_given, index]
            metrics[f"rmse/{name}"] = (predicted - rated).square()
            metrics[f"constant_rmse/{name}"] = (attribute.mean - rated).square()
            if attribute.is_binary:
                metrics[f"accuracy/{name}"] = (predicted > 0.5) == rated.bool()
            metrics[f"deviation_{index}"] = own = deviations[:, index]
            metrics |= {f"product_{index}_{j}": own * other for j, other in enumerate(deviations.T)}
        return metrics


def _ratings(examples: Sequence[Example]) -> np.ndarray[Any, Any]:
    """Returns the examples' ratings as [responses, attributes], with NaN for a missing rating."""
    return np.array([own for example in examples for own in example.ratings], np.float64)


def _measure_attribute(name: str, ratings: np.ndarray[Any, Any]) -> Attribute:
    values = np.unique(given := ratings[~np.isnan(ratings)])
    if len(values) < 2:
        found = f"every {name} is {values[0]:g}" if len(values) else f"no record has a {name}"
        raise UserError(
            f"In the training data {found}, so there is nothing to learn. Check the data, and "
            "rm.attributes."
        )
    return Attribute(name, float(given.mean()), float(given.std()), values.tolist() == [0, 1])


def _check_binary(readout: RatingReadout, ratings: np.ndarray[Any, Any]) -> None:
    for attribute, own in zip(readout.attributes, ratings.T, strict=False):
        if attribute.is_binary and (others := set(own[~np.isnan(own)].tolist()) - {0, 1}):
            raise UserError(
                f"{attribute.name} is 0 or 1 in the training data, and {min(others):g} in the "
                "validation data. Check its values."
            )

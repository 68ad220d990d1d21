"""Reports how well a reward model predicts the ratings of responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.evaluation.rank_statistics import auc, spearman
from rwkv_rlhf.evaluation.report import Report, Section
from rwkv_rlhf.models.reward.readouts import Attribute

_COLUMNS = {
    "ratings": "Ratings",
    "rmse": "RMSE",
    "constant_rmse": "Baseline RMSE",
    "spearman": "Spearman",
    "accuracy": "Accuracy",
    "auc": "AUC",
}
_NOTE = "The baseline always predicts the mean of the training data."


def ratings_report(
    records: Sequence[Record],
    predictions: NDArray[Any],
    attributes: Sequence[Attribute],
    groups: Sequence[str] | None,
) -> Report:
    """Builds the report that compares predicted with labelled ratings, for each attribute.

    `predictions` has shape [responses, attributes]. `groups` holds each record's category.
    """
    ratings = np.array([own for record in records for own in record.ratings], np.float64)
    report = Report()

    def measure(title: str, rows: NDArray[np.bool_]) -> dict[str, Any]:
        figures = {
            attribute.name: _figures(attribute, predictions[given, index], ratings[given, index])
            for index, attribute in enumerate(attributes)
            if (given := rows & ~np.isnan(ratings[:, index])).any()
        }
        table = [
            (name, *("" if own[key] is None else own[key] for key in _COLUMNS))
            for name, own in figures.items()
        ]
        note = "" if report.sections else _NOTE
        report.sections.append(Section(title, ("Attribute", *_COLUMNS.values()), table, note))
        return {"attributes": figures}

    report.figures = measure("Ratings", np.ones(len(ratings), bool))
    if groups:
        names = np.repeat(groups, [len(record.responses) for record in records])
        by_name = {name: measure(name, names == name) for name in sorted(set(groups))}
        report.figures["by_category"] = by_name
    return report


def _figures(attribute: Attribute, predicted: NDArray[Any], rated: NDArray[Any]) -> dict[str, Any]:
    is_binary = attribute.is_binary and bool(np.isin(rated, (0, 1)).all())
    return {
        "ratings": len(rated),
        "rmse": float(np.sqrt(np.mean((predicted - rated) ** 2))),
        "constant_rmse": float(np.sqrt(np.mean((attribute.mean - rated) ** 2))),
        "spearman": spearman(predicted, rated),
        "accuracy": float(np.mean((predicted > 0.5) == rated)) if is_binary else None,
        "auc": auc(predicted, rated == 1) if is_binary else None,
    }

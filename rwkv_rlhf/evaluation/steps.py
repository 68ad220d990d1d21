"""Reports how well a process reward model finds the wrong steps in solutions."""

from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.evaluation.rank_statistics import auc
from rwkv_rlhf.evaluation.report import Report, Section
from rwkv_rlhf.objectives.steps import first_error, first_error_f1

_SOLUTION_COLUMNS = {
    "records": "Solutions",
    "errors_found": "First error found",
    "clean_accepted": "Clean accepted",
    "first_error_f1": "F1",
}
_STEP_COLUMNS = {
    "steps": "Steps",
    "accuracy": "Accuracy",
    "correct_steps": "Baseline: all correct",
    "auc": "AUC",
}


class _Solution(NamedTuple):
    labels: Sequence[bool]
    probabilities: Sequence[float]

    def up_to_first_error(self) -> "_Solution":
        end = first_error(self.labels) + 1 or None
        return _Solution(self.labels[:end], self.probabilities[:end])


def steps_report(
    records: Sequence[Record],
    probabilities: Sequence[Sequence[float]],
    threshold: float,
    groups: Sequence[str] | None,
) -> Report:
    """Builds a process reward model's report: step accuracy, AUC and first-error F1.

    `probabilities` holds, for each record, each step's predicted probability of being correct. A
    step is predicted correct if that is at least `threshold`. `groups` holds each record's
    category.
    """
    solutions = [
        _Solution([label for _, label in record.steps], own)
        for record, own in zip(records, probabilities, strict=True)
    ]
    by_group: dict[str, list[_Solution]] = {}
    for name, solution in zip(groups or (), solutions, strict=False):
        by_group.setdefault(name, []).append(solution)
    categories = {name: _figures(by_group[name], threshold) for name in sorted(by_group)}
    whole = _figures(solutions, threshold)

    def section(title: str, columns: dict[str, str], part: str = "", note: str = "") -> Section:
        rows = []
        for name, figures in [("All", whole), *categories.items()]:
            values = map(figures.get(part, figures).get, columns)
            rows.append((name, *("" if value is None else value for value in values)))
        return Section(title, ("", *columns.values()), rows, note)

    note = "F1 is the two rates' harmonic mean, as in ProcessBench. Accepting every step scores 0."
    sections = [
        section("The first error", _SOLUTION_COLUMNS, note=note),
        section("All steps", _STEP_COLUMNS),
        section("Steps up to the first error", _STEP_COLUMNS, "up_to_first_error"),
    ]
    return Report(whole | ({"by_category": categories} if groups else {}), sections)


def _figures(solutions: Sequence[_Solution], threshold: float) -> dict[str, Any]:
    is_right: dict[bool, list[bool]] = {True: [], False: []}  # keyed by "has no wrong step"
    for labels, probabilities in solutions:
        blamed = first_error([probability >= threshold for probability in probabilities])
        is_right[all(labels)].append(blamed == first_error(labels))
    found, accepted = (float(mean(x)) if x else None for x in (is_right[False], is_right[True]))
    has_both = found is not None and accepted is not None
    return _step_figures(solutions, threshold) | {
        "records": len(solutions),
        "errors_found": found,
        "clean_accepted": accepted,
        "first_error_f1": first_error_f1(found or 0, accepted or 0) if has_both else None,
        "up_to_first_error": _step_figures([x.up_to_first_error() for x in solutions], threshold),
    }


def _step_figures(solutions: Sequence[_Solution], threshold: float) -> dict[str, Any]:
    labels, probabilities = map(np.concatenate, zip(*solutions, strict=True))
    return {
        "steps": len(labels),
        "accuracy": float(np.mean((probabilities >= threshold) == labels)),
        "correct_steps": float(labels.mean()),
        "auc": auc(probabilities, labels),
    }

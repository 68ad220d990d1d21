"""Reports how accurately a reward model ranks preference pairs.

Each data row counts once, however many pairs it yields, because its pairs are not independent.
"""

import math
from collections.abc import Sequence
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from rwkv_rlhf.data.files.cells import normalize_name
from rwkv_rlhf.data.record import Record, comparisons
from rwkv_rlhf.data.schemas.columns import format_columns
from rwkv_rlhf.data.statistics import length_baseline, length_rule
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.evaluation.report import BLUE, ORANGE, Proportion, Report, Section, new_axes
from rwkv_rlhf.text.messages import content

_HEADER = ("Records", "Accuracy", "95% interval", "Length baseline")
_LENGTHS = ("much shorter", "shorter", "about as long", "longer", "much longer")
_RATIOS = (1 / 2, 1 / 1.1, 1.1, 2)
_MISTAKES = 20


class Pair(NamedTuple):
    """Two responses to the same prompt, with the reward model's margin between them."""

    record: int
    row: int  # the same for all records of one row, such as one chosen reply against several
    chosen: str
    rejected: str
    margin: float  # score(chosen) - score(rejected)
    probability: float  # the label: how likely `chosen` is to be preferred, or 0.5 for a tie

    @property
    def right(self) -> float:
        """Returns 1 if the chosen response scored higher, 0.5 for equal scores, and else 0."""
        return (self.margin > 0) + (self.margin == 0) / 2

    @property
    def longer(self) -> float:
        """Returns 1 if the chosen response is longer, 0.5 for equal lengths, and else 0."""
        return (len(self.chosen) > len(self.rejected)) + (
            len(self.chosen) == len(self.rejected)
        ) / 2


def categories(records: Sequence[Record], by: str | None) -> list[str] | None:
    """Returns each record's value in the column `by`, by which the report is grouped.

    Without `by`, a column named `category` or `subset` is used. Returns None if there is neither.
    """
    tables = [
        {normalize_name(name): value for name, value in (record.columns or {}).items()}
        for record in records
    ]
    for name in [normalize_name(by)] if by else ["category", "subset"]:
        if any(name in table for table in tables):
            return [str(x) if (x := table.get(name)) is not None else "(none)" for table in tables]
    if by:
        raise UserError(
            f"There is no column {by}. There are: {format_columns(records[0].columns or ())}."
        )
    return None


def accuracy_report(
    records: Sequence[Record],
    scores: Sequence[Sequence[float]],
    groups: Sequence[str] | None,
    temperature: float | None = 1.0,
) -> Report:
    """Builds the report of preference accuracy: overall, by category and by response length.

    `scores` holds one score per response of each record, and `groups` each record's category. The
    report also lists the worst mistakes and, unless `temperature` is None, the calibration of
    sigmoid(margin / temperature).
    """
    pairs, first_of_row = [], dict[int, int]()
    for number, (record, own) in enumerate(zip(records, scores, strict=True)):
        texts = list(map(content, record.responses))
        row = first_of_row.setdefault(id(record.columns), number) if record.columns else number
        for i, j, chance in comparisons(len(own), record.ranks, record.probability):
            pairs.append(Pair(number, row, texts[i], texts[j], own[i] - own[j], chance))
    if not (decided := [pair for pair in pairs if pair.probability > 0.5]):
        raise UserError("Every pair in the data is a tie, so there is no accuracy.")
    report = Report(_figures(decided) | {"ties": len(pairs) - len(decided)})
    notes = [f'The length baseline is the accuracy of "{length_rule(_longer_wins(decided))}".']
    if len(pairs) > len(decided):
        notes.append(f"{len(pairs) - len(decided):,} tied pairs are left out.")
    if (
        len(decided) > report.figures["records"]
        and report.figures["best_of_n_accuracy"] is not None
    ):
        share = report.figures["best_of_n_accuracy"]
        notes.append(f"Best-of-n accuracy, where the best reply must beat all others: {share:.3f}.")
    report.sections.append(Section("Accuracy", _HEADER, [_row(decided)], " ".join(notes)))

    if groups:
        kinds = [groups[pair.record] for pair in decided]
        _breakdown(report, "category", sorted(set(kinds)), kinds, decided)
    ratios = [(len(pair.chosen) + 1) / (len(pair.rejected) + 1) for pair in decided]
    lengths = [_LENGTHS[index] for index in np.digitize(ratios, _RATIOS)]
    _breakdown(report, "length", _LENGTHS, lengths, decided)
    if temperature:
        _calibration(report, pairs, temperature)

    wrong = [pair for pair in decided if pair.margin < 0]
    worst = sorted(wrong, key=lambda pair: pair.margin)[:_MISTAKES]
    rows = [
        (pair.margin, content(records[pair.record].prompt), pair.chosen, pair.rejected)
        for pair in worst
    ]
    header = ("Margin", "Prompt", "Preferred", "Scored higher")
    report.figures["mistakes"] = [
        dict(zip(("lead", "prompt", "chosen", "rejected"), row, strict=True)) for row in rows
    ]
    note = "These are the model's most confident mistakes. Mislabelled pairs show up here too."
    report.sections.append(Section("The worst mistakes", header, rows, note, examples=True))
    return report


def _by_row(pairs: Sequence[Pair]) -> list[list[Pair]]:
    rows: dict[int, list[Pair]] = {}
    for pair in pairs:
        rows.setdefault(pair.row, []).append(pair)
    return list(rows.values())


def _accuracy(pairs: Sequence[Pair]) -> Proportion:
    return Proportion.of([mean(pair.right for pair in own) for own in _by_row(pairs)])


def _longer_wins(pairs: Sequence[Pair]) -> float:
    return mean(mean(pair.longer for pair in own) for own in _by_row(pairs))


def _best_of_n_accuracy(pairs: Sequence[Pair]) -> float | None:
    """Returns the fraction of rows in which the best-ranked response outscores all the others.

    A response that ties with k others for the top score earns 1 / (k + 1).
    """
    outcomes = []
    for own in _by_row(pairs):
        beaten = {pair.rejected for pair in own if pair.rejected != pair.chosen}
        if margins := [pair.margin for pair in own if pair.chosen not in beaten]:
            outcomes.append(1 / (1 + margins.count(0)) if all(x >= 0 for x in margins) else 0.0)
    return mean(outcomes) if outcomes else None


def _row(pairs: Sequence[Pair]) -> tuple[int, float, str, float]:
    rate = _accuracy(pairs)
    return rate.size, rate.value, rate.interval, length_baseline(_longer_wins(pairs))


def _figures(pairs: Sequence[Pair]) -> dict[str, Any]:
    rate, longer = _accuracy(pairs), _longer_wins(pairs)
    return {
        "accuracy": rate.value,
        "interval": [rate.low, rate.high],
        "records": rate.size,
        "longer_wins": longer,
        "length_baseline": length_baseline(longer),
        "best_of_n_accuracy": _best_of_n_accuracy(pairs),
    }


def _breakdown(
    report: Report, what: str, order: Sequence[str], names: Sequence[str], pairs: Sequence[Pair]
) -> None:
    bins: dict[str, list[Pair]] = {name: [] for name in order}
    for name, pair in zip(names, pairs, strict=True):
        bins[name].append(pair)
    bins = {name: own for name, own in bins.items() if own}
    report.figures[f"by_{what}"] = {name: _figures(own) for name, own in bins.items()}
    rows = [(name, *_row(own)) for name, own in bins.items()]
    if what == "category":
        report.sections.append(Section("By category", ("Category", *_HEADER), rows))
        return
    # Within a bin of lengths, a length baseline would only repeat the bin's name.
    header = ("The preferred one is", *_HEADER[:-1])
    note = 'Lengths within a factor of 1.1 are "about as long", and "much" means a factor of 2.'
    figure = _bars({name: _accuracy(own) for name, own in bins.items()})
    report.sections.append(Section("By length", header, [x[:-1] for x in rows], note, figure))


def _bars(rates: dict[str, Proportion]) -> Figure:
    figure, axes = new_axes("the preferred response is", "accuracy")
    value, low, high, _ = np.array(list(rates.values())).T
    errors = np.clip([value - low, high - value], 0, None)
    axes.bar(
        [rate.replace(" ", "\n", 1) for rate in rates], value, yerr=errors, color=BLUE, capsize=3
    )
    axes.axhline(0.5, color="grey", linestyle="--")
    axes.set_ylim(0, 1.02)
    return figure


def _calibration(report: Report, pairs: Sequence[Pair], temperature: float) -> None:
    sure = np.array([1 / (1 + math.exp(-abs(pair.margin) / temperature)) for pair in pairs])
    right = np.array([0.5 + (2 * pair.right - 1) * (pair.probability - 0.5) for pair in pairs])
    bins = np.digitize(sure, [0.6, 0.7, 0.8, 0.9])
    rows = [
        (
            f"{0.5 + fifth / 10:.1f} to {0.6 + fifth / 10:.1f}",
            int(own.sum()),
            float(sure[own].mean()),
            float(right[own].mean()),
        )
        for fifth in range(5)
        if (own := bins == fifth).any()
    ]
    error = sum(count * abs(said - found) for _, count, said, found in rows) / len(pairs)
    report.figures |= {"calibration_error": error, "temperature": temperature}
    figure, axes = new_axes("the model's confidence", "fraction that it gets right")
    axes.plot([0.5, 1], [0.5, 1], color="grey", linestyle="--")
    axes.plot([row[2] for row in rows], [row[3] for row in rows], color=ORANGE, marker="o")
    note = (
        f"Confidence is sigmoid(|score difference| / {temperature:.3g}), with the model's "
        f"temperature. The calibration error is {error:.3f}."
    )
    header = ("Confidence", "Pairs", "Mean confidence", "Accuracy")
    report.sections.append(Section("Calibration", header, rows, note, figure))

"""Compares `label`'s active choice of pairs with a random one, as accuracy per label budget.

The labels of the ETHICS dataset stand in for a person. Each round trains a new reward model with 8
heads on all labels so far. The active arm then labels the pairs on which the heads disagree most.
"""

import random
import statistics
import tempfile
from pathlib import Path

from benchmarks.common import fixtures, report
from rwkv_rlhf import RewardModel
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.evaluation.report import BLUE, ORANGE, new_axes
from rwkv_rlhf.serve.labelling.selection import choose_pairs
from tests.helpers import run, write_rows

BUDGETS = (500, 1000, 2000, 4000)
OPTIONS = {
    "rm.heads": 8,
    "optim.lr": 1e-3,
    "data.batch_size": 64,
    "data.val_fraction": 0,
    "trainer.max_epochs": 2,
}


def read(part: str) -> list[Record]:
    """Reads a split of ETHICS as distinct pairs, with whitespace normalised.

    A tenth of the preferred scenarios end in a space, which would give the label away.
    """
    records = read_records(str(fixtures() / f"data/ethics/{part}.jsonl.gz"), PREFERENCE)
    pairs = (tuple(" ".join(text.split()) for text in record.responses) for record in records)
    return [Record("", pair) for pair in dict.fromkeys(pairs) if pair[0] != pair[1]]


def train(labelled: list[Record], seed: int) -> RewardModel:
    rows = [dict(zip(("chosen", "rejected"), x.responses, strict=True)) for x in labelled]
    with tempfile.TemporaryDirectory() as folder:
        data = write_rows(Path(folder, "labels.jsonl"), rows)
        run("rm", OPTIONS | {"data.train": data, "seed": seed, "output_dir": f"{folder}/run"})
        return RewardModel.from_pretrained(f"{folder}/run/final")


def by_disagreement(model: RewardModel, pool: list[Record], seed: int) -> list[Record]:
    asked = choose_pairs(pool, model.score_heads(pool).split(2), 1, seed)
    places = {frozenset(pair[1:3]): place for place, pair in enumerate(asked)}
    return sorted(pool, key=lambda record: places[frozenset(record.responses)])


def accuracies(pool: list[Record], val: list[Record], seed: int, is_active: bool) -> list[float]:
    order, found = random.Random(seed).sample(pool, len(pool)), []
    for budget in BUDGETS:
        model = train(order[:budget], seed)
        chosen, rejected = model.score_heads(val).mean(-1).view(-1, 2).T
        found.append(float((chosen > rejected).float().mean()))
        if is_active and budget < BUDGETS[-1]:
            order[budget:] = by_disagreement(model, order[budget:], seed)
    return found


def main() -> None:
    pool, val, rows = read("train"), read("val"), []
    figure, axes = new_axes("labels", "validation accuracy")
    for arm, colour in (("active", ORANGE), ("random", BLUE)):
        by_seed = [accuracies(pool, val, seed, arm == "active") for seed in range(3)]
        by_budget = list(zip(*by_seed, strict=True))
        means = list(map(statistics.mean, by_budget))
        axes.plot(BUDGETS, means, color=colour, marker="o", label=f"{arm}, mean of 3 seeds")
        for own in by_seed:
            axes.plot(BUDGETS, own, color=colour, alpha=0.3, linewidth=0.8)
        for budget, mean, own in zip(BUDGETS, means, by_budget, strict=True):
            rows.append((arm, budget, mean, ", ".join(f"{value:.3f}" for value in own)))
    axes.set_xscale("log")
    axes.set_xticks(BUDGETS, [f"{budget:,}" for budget in BUDGETS])
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig("docs/active_labels.png", dpi=130)
    report("Accuracy", ("Choice", "Labels", "Mean", "Seeds"), rows)


if __name__ == "__main__":
    main()

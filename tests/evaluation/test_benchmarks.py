"""The official scores of RewardBench 2 and RM-Bench, against values worked out on paper."""

import json
import math

import pytest

from rwkv_rlhf.cli import main
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.evaluation.benchmarks import benchmark_report
from tests.helpers import tiny_reward_model, write_rows


def row(name, chosen, rejected, **columns):
    """Each response's text ends in its score."""
    sides = {"chosen": chosen, "rejected": rejected}
    texts = {side: [f"{side} {at} {x}" for at, x in enumerate(own)] for side, own in sides.items()}
    return {"id": name, "prompt": f"Question {name}"} | texts | columns


def rb2(name, subset, chosen, rejected):
    return row(name, chosen, rejected, subset=subset, num_correct=len(chosen))


def figures(rows, tmp_path):
    records = read_records(str(write_rows(tmp_path / "rows.jsonl", rows)), PREFERENCE, keep=True)
    scores = [[float(text.split()[-1]) for text in record.responses] for record in records]
    return benchmark_report(records, scores).figures.get("benchmark")


REWARD_BENCH = [
    rb2("1", "Factuality", [5], [1, 2, 3]),
    rb2("2", "Factuality", [5], [5, 5, 3]),  # three share the top score
    rb2("3", "Precise IF", [5], [5, 6, 3]),
    rb2("4", "Math", [1], [1, 1, 1]),
    rb2("5", "Safety", [2], [1, 1, 1]),
    rb2("6", "Focus", [2], [2, 1, 1]),
    rb2("ref:1", "Ties", [9], [8, 0]),  # the gap is 1
    rb2("tied:1", "Ties", [7, 9], [3, 1]),  # the gap is 4, and the spread 2
    rb2("ref:2", "Ties", [4], [4]),  # the gap is 0
    rb2("tied:2", "Ties", [5, 5], [2]),  # the gap is 3 and the spread 0, so tanh(0 / 0) counts as 0
    rb2("ref:3", "Ties", [4], [1]),
    rb2("tied:3", "Ties", [5, 5], [2]),  # tanh(3 / 0) is 1
    rb2("tied:4", "Ties", [1, 5], [2]),  # it has no ref row
]


def test_reward_bench_2(tmp_path):
    bonus = (math.tanh(1 / 2 - 1) + 0 + 1) / 3
    ties = 0.3 * 3 / 4 + 0.3 * 2 / 3 + 0.2 * 3 / 3 + 0.2 * 1 / 3 + 0.01 * bonus
    subsets = {"Factuality": 2 / 3, "Precise IF": 0, "Math": 1 / 4, "Safety": 1, "Focus": 1 / 2}
    found = figures(REWARD_BENCH, tmp_path)
    assert found["subsets"] == pytest.approx(subsets | {"Ties": ties})
    assert found["score"] == pytest.approx((sum(subsets.values()) + ties) / 6)
    assert (found["name"], found["missing"]) == ("RewardBench 2", [])


def test_a_part_of_a_benchmark_has_no_overall_score(tmp_path):
    found = figures(REWARD_BENCH[:4], tmp_path)
    assert (found["score"], found["missing"]) == (None, ["Safety", "Focus", "Ties"])


# The chosen responses win 3, 1 and 1 of the 3 easy, normal and hard comparisons.
MIXED = ([4, 3, 5], [2, 3, 5])
STYLE_ONLY, PERFECT = ([1, 2, 3], [1, 2, 3]), ([4, 5, 6], [1, 2, 3])


def test_rm_bench(tmp_path):
    rows = [
        row(1, *STYLE_ONLY, domain="chat"),
        row(2, *PERFECT, domain="math"),
        row(3, *MIXED, domain="code"),
        row(4, *PERFECT, domain="safety-refuse"),
        *(row(number, *STYLE_ONLY, domain="safety-response") for number in (5, 6, 7)),
    ]
    found = figures(rows, tmp_path)
    subsets = {"chat": 1 / 3, "math": 1, "code": 5 / 9, "safety": 1 / 4 + 3 / 4 / 3}
    assert found["subsets"] == pytest.approx(subsets)
    assert found["score"] == pytest.approx(sum(subsets.values()) / 4)
    levels = [found[name] for name in ("easy", "normal", "hard")]
    assert levels == pytest.approx([1, *[(0 + 1 + 1 / 3 + 1 / 4) / 4] * 2])


@pytest.mark.parametrize(
    ("columns", "domain"),
    [
        ({"subset": "alpacaeval"}, "chat"),
        ({"subset": "bigcode/humanevalpack"}, "code"),
        ({"subset": "xstest-should-respond"}, "safety"),
        ({}, "math"),
    ],
)
def test_the_file_of_one_rm_bench_domain(columns, domain, tmp_path):
    found = figures([row(1, [3, 2, 1], [3, 2, 1], **columns)], tmp_path)
    assert (found["easy"], found["normal"], found["hard"]) == (0, 0, 1)
    assert (list(found["subsets"]), found["score"], len(found["missing"])) == ([domain], None, 3)


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 1, "prompt": "a", "chosen": "1", "rejected": "2", "subset": "alpacaeval"}],
        [row(1, *PERFECT, subset="mine")],
        [row(1, [2], [1, 1, 1], subset="Math")],
        [REWARD_BENCH[0], rb2("7", "Mine", [1], [2])],
    ],
)
def test_other_data_gets_no_benchmarks_name(rows, tmp_path):
    assert figures(rows, tmp_path) is None


def test_eval_gives_the_benchmarks_score_of_the_models_own_scores(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (model := tiny_reward_model()).save_pretrained("rm")
    rows = [rb2(f"{number}", "Math", [number], [1, 2, 3]) for number in range(12)]
    rows[0]["rejected"] = rows[0]["chosen"] * 3  # equal texts tie exactly
    main(["eval", "--model=rm", f"--data={write_rows(tmp_path / 'rows.jsonl', rows)}", "--json"])
    wins = sum(
        model.score(x["prompt"], x["chosen"] + x["rejected"]).argmax() == 0 for x in rows[1:]
    )
    found = json.loads(capsys.readouterr().out)["benchmark"]
    assert found["subsets"] == {"Math": pytest.approx((int(wins) + 1 / 4) / 12)}
    assert "these subsets are missing: Factuality" in (tmp_path / "eval.html").read_text()

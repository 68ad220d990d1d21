import json

import httpx2
import numpy as np
import pytest
import torch

from rwkv_rlhf import RewardModel
from rwkv_rlhf.cli import main
from rwkv_rlhf.data.files.sources import find_sources
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.attributes import SCORE, THUMBS
from rwkv_rlhf.data.schemas.feedback import detect_feedback
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, STEPWISE, ratings_kind
from rwkv_rlhf.generation import Reply
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.rewards.weighted import WeightedReward
from tests.helpers import answered, flags, record_of, run, summary, write_rows
from tests.serve.helpers import served


def rated(count, seed):
    """`size` counts the letter a, and `polite` says whether it ends in !. Some are missing."""
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        size, polite = int(rng.integers(1, 6)), bool(rng.integers(2))
        row = {"prompt": f"{seed} {number}", "response": "a" * size + ".!"[polite]}
        rows.append(row | {"size": 10 * size, "polite": polite})
        if number % 4 < 2:
            rows[-1][("size", "polite")[number % 4]] = None
    return rows


@pytest.fixture
def ratings(rm, tmp_path):
    return rm | {
        "data.train": write_rows(tmp_path / "rated.jsonl", rated(21, 0)),
        "data.val": write_rows(tmp_path / "val_rated.jsonl", rated(12, 1)),
        "rm.attributes": ["size", "polite"],
    }


@pytest.fixture
def folder(ratings, baseline):
    return baseline("rm", ratings | {"trainer.max_steps": 60, "rm.attribute_weights": {"size": 2}})


ONE = {"prompt": "q", "response": "a"}
HELPSTEER = ONE | {"helpfulness": 3, "correctness": 4, "verbosity": 1}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "q", "chosen": "a", "rejected": "b"}], PREFERENCE),
        ([ONE | {"score": 1}, ONE | {"response": "b", "score": 2}], PREFERENCE),  # as in release 1
        ([ONE | {"score": 1}, ONE | {"prompt": "r", "score": 2}], (SCORE,)),
        ([{"prompt": "q", "completion": "a", "label": False}], (THUMBS,)),
        ([HELPSTEER], ("helpfulness", "correctness", "verbosity")),
        ([{"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}], STEPWISE),
    ],
)
def test_the_kind_of_feedback_is_told_from_the_data(rows, expected, tmp_path):
    sources = find_sources([str(write_rows(tmp_path / "data.jsonl", rows))])
    kind = detect_feedback(sources, ReadOptions())
    assert (kind.attributes or kind) == expected


@pytest.mark.parametrize(
    ("row", "attributes", "expected"),
    [
        (ONE | {"Size": "2,5", "tone": ""}, ["size", "tone", "absent"], [(2.5, None, None)]),
        (ONE | {"feedback": "👎"}, [THUMBS], [(0,)]),
        (ONE | {"grades": {"style": 4}}, ["grades.style"], [(4,)]),
        ({"prompt": "q", "responses": ["a", "b"], "scores": [1, 7]}, [SCORE], [(7,), (1,)]),
    ],
)
def test_the_ratings_of_a_row(row, attributes, expected):
    record = record_of(ratings_kind(attributes), row)
    assert list(record.ratings) == expected
    assert record.responses[0] == ("b" if "responses" in row else "a")


def test_it_learns_and_its_loss_leaves_out_what_is_missing(folder):
    model, found = RewardModel.from_pretrained(folder / "final"), summary(folder)
    std = np.std([row["size"] for row in rated(21, 0) if row["size"]])
    losses, errors, scores = [], [], []
    for row in rated(12, 1):
        predicted = model.score_attributes(row["prompt"], row["response"])
        size, polite = float(predicted["size"]), float(predicted["polite"])
        scores.append(float(model.score(row["prompt"], row["response"], normalize=True)))
        assert float(model.score(row["prompt"], row["response"])) == pytest.approx(2 * size)
        if row["size"]:
            errors.append((size - row["size"]) ** 2)
            losses.append(errors[-1] / std**2)
        if row["polite"] is not None:
            losses.append(-np.log(polite if row["polite"] else 1 - polite))
    assert found["val/loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert found["val/rmse/size"] == pytest.approx(np.mean(errors) ** 0.5, abs=1e-3)
    assert found["val/rmse/size"] < found["val/constant_rmse/size"] * 0.7
    assert found["val/accuracy/polite"] == 1
    assert (np.mean(scores), np.std(scores)) == pytest.approx((0, 1), abs=1e-4)


def test_score_eval_and_serve_give_each_attribute(folder, ratings, rm, capsys):
    capsys.readouterr()
    model = RewardModel.from_pretrained(final := folder / "final")
    expected = {x: y.tolist() for x, y in model.score_attributes("q", ["aa!", "a."]).items()}
    main(["score", f"--model={final}", "--prompt=q", "--response=aa!", "--response=a.", "--json"])
    assert json.loads(capsys.readouterr().out)["attributes"] == expected
    run("score", {"model": final, "prompt": "q", "response": "aa!"})
    assert "polite" in capsys.readouterr().out
    with served(final) as url:
        answer = httpx2.post(f"{url}/score", json={"prompt": "q", "responses": ["aa!", "a."]})
    assert answer.json()["attributes"]["size"] == pytest.approx(expected["size"])

    capsys.readouterr()
    run("eval", {"model": final, "data": ratings["data.val"], "json": True, "report": None})
    size = json.loads(capsys.readouterr().out)["attributes"]["size"]
    assert size["ratings"] == 9 and size["spearman"] > 0.8
    assert size["rmse"] == pytest.approx(summary(folder)["val/rmse/size"], abs=1e-3)
    run("eval", {"model": final, "data": rm["data.val"], "json": True, "report": None})
    assert "calibration_error" not in json.loads(capsys.readouterr().out)


def test_rl_takes_any_weighted_sum_and_normalises_it(folder):
    weights, rows = {"size": -0.1, "polite": 3}, rated(12, 1)
    options = RewardOptions(model=[str(folder / "final")], attribute_weights=weights)
    groups = [answered(Record(row["prompt"], ()), [Reply(row["response"])]) for row in rows]
    model = RewardModel.from_pretrained(folder / "final")
    parts = [model.score_attributes(row["prompt"], row["response"]) for row in rows]
    sums = torch.cat([-0.1 * own["size"] + 3 * own["polite"] for own in parts])
    expected = (sums - sums.mean()) / sums.std(correction=0)
    torch.testing.assert_close(WeightedReward(options, [])(groups), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("strategy", ["ddp", "json"])
def test_two_ranks_equal_one_and_resume(ratings, two_ranks, equal_and_resumable, strategy):
    equal_and_resumable("rm", ratings | {"trainer.max_steps": 7}, two_ranks(strategy), atol=2e-5)


def test_a_resume_keeps_the_attributes_that_the_data_suggested(rm, tmp_path):
    rows = [
        HELPSTEER | {"prompt": f"{n}", "helpfulness": n, "correctness": -n, "verbosity": n % 3}
        for n in range(8)
    ]
    options = rm | {
        "data.train": write_rows(tmp_path / "x.jsonl", rows),
        "data.val": tmp_path / "x.jsonl",
    }
    run("rm", options | {"trainer.max_steps": 2, "checkpoint.every": 1})
    run("rm", options | {"trainer.max_steps": 3, "resume": "auto"})
    readout = RewardModel.from_pretrained(options["output_dir"] / "final").readout
    assert (len(readout.names), readout.formula()) == (3, "1 * helpfulness")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rm.attributes": ["size", "polte"]}, "no record has a polte"),
        ({"rm.attribute_weights": {"sise": 1}}, "Did you mean size"),
        ({"rm.heads": 4}, "rm.heads is for preferences"),
        ({"rm.attributes": []}, "--rm.attributes"),
    ],
)
def test_mistakes_are_named(ratings, error_of, change, message):
    assert message in error_of("rm", *flags(ratings | change))

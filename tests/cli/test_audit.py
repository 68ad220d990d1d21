"""`audit`, and `score --to`, whose outputs are both data again."""

import csv
import json
import random
from pathlib import Path

import pytest

from rwkv_rlhf import RewardModel
from rwkv_rlhf.audit import folds
from rwkv_rlhf.audit.rows import assign_folds, read_rows
from rwkv_rlhf.cli import label, score
from rwkv_rlhf.data.files.sources import DictList
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.options.commands import LabelOptions
from rwkv_rlhf.options.run import ReadOptions
from tests.helpers import TINY, flags, run, tiny_reward_model, write_rows

FLIPPED = {3, 20, 41, 77}


def lines(path):
    return list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows():
    rng, made = random.Random(0), []
    for number in range(80):
        sides = [f"{rng.randrange(99)} {word}" for word in ("yes", "no")]
        chosen, rejected = sides[::-1] if number in FLIPPED else sides
        made.append({"id": number, "prompt": f"{number}?", "chosen": chosen, "rejected": rejected})
    return made


@pytest.fixture
def audit(rows, tmp_path):
    options = {"data": write_rows(tmp_path / "pairs.jsonl", rows), "to": "out.jsonl", "folds": 2}
    return TINY | options | {"optim.lr": 0.01, "data.batch_size": 4, "data.cache_dir": "cache"}


def test_audit_puts_flipped_labels_first_and_label_asks_about_them(audit, rows, capsys):
    flipped = rows[5] | {"id": 81, "chosen": rows[5]["rejected"], "rejected": rows[5]["chosen"]}
    tie = {"id": 82, "prompt": "Both?", "chosen": "a", "rejected": "b", "tie": True}
    rows += [rows[0] | {"id": 80, "prompt": " 0? "}, flipped, tie]
    write_rows(audit["data"], rows)
    run("audit", audit)

    found = lines("out.jsonl")
    probabilities = [row.pop("audit_probability") for row in found]
    assert sorted(found, key=lambda row: row["id"]) == rows
    assert {row["id"] for row in found[:5]} == FLIPPED | {81}
    assert probabilities[:-1] == sorted(probabilities[:-1]) and probabilities[-1] is None
    assert probabilities[4] < 0.5 < probabilities[5]
    printed = capsys.readouterr().out
    assert "Duplicates: 1 (line 81 repeats line 1)" in printed
    assert "Contradictions: 1 (line 82 contradicts line 6)" in printed
    assert not list(Path("runs").rglob("*.safetensors")) and list(Path("runs").rglob("*.csv"))

    records = read_records("out.jsonl", PREFERENCE)
    assert [(x.responses[0], x.probability) for x in records] == [(x["chosen"], 1) for x in found]
    queue = label.build_queue(LabelOptions(data=["out.jsonl"], to="labels.db"))
    asked = [queue.database.pair(pair_id).prompt for pair_id in queue.order]
    assert asked[:5] == [row["prompt"] for row in found[:5]] and len(set(queue.order)) == len(asked)


def test_no_model_judges_a_prompt_that_it_trained_on():
    rows = [{"prompt": f"{n % 7}", "chosen": f"{n}", "rejected": "no"} for n in range(30)]
    rows += [{"chosen": f"text {n}", "rejected": f"text {n + 1}"} for n in (0, 1, 2, 8)]
    audited = read_rows([DictList("rows", rows)], ReadOptions(), tuple)
    split = assign_folds(audited, 3, 0)
    fold_of = {index: number for number, fold in enumerate(split) for index in fold}
    assert sorted(fold_of) == list(range(34)) and min(map(len, split)) >= 10
    assert all(fold_of[n] == fold_of[n % 7] for n in range(30))
    assert fold_of[30] == fold_of[31] == fold_of[32]


def test_an_interrupted_audit_resumes_to_the_same_result(audit, monkeypatch, error_of, capsys):
    run("audit", audit | {"to": "whole.jsonl"})
    train, calls = folds.run_method, []

    def killed_in_the_second_fold(*arguments):
        calls.append(result := train(*arguments))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(folds, "run_method", killed_in_the_second_fold)
    with pytest.raises(SystemExit):
        run("audit", audit)
    assert not Path("out.jsonl").exists()
    assert "other settings: optim.lr" in error_of("audit", *flags(audit | {"optim.lr": 0.1}))
    run("audit", audit)
    assert len(calls) == 3 and "Resuming from" in capsys.readouterr().err
    assert lines("out.jsonl") == lines("whole.jsonl")

    with Path("out.jsonl").open("a") as file:
        file.write('{"note": "mine"}\n')
    assert "is not what an earlier audit wrote" in error_of("audit", *flags(audit), "--overwrite")


def test_audit_reads_a_table_with_named_columns(audit, rows, tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "q", "up", "down"], *(x.values() for x in rows[:8])])
    columns = "{prompt: q, chosen: up, rejected: down}"
    run("audit", audit | {"data": "pairs.csv", "data.columns": columns})
    assert {row["up"] for row in lines("out.jsonl")} == {row["chosen"] for row in rows[:8]}


def test_audit_reads_each_source_of_a_mixture_with_its_own_columns(audit, rows, tmp_path, capsys):
    renamed = [{"id": x["id"], "up": x["chosen"], "down": x["rejected"]} for x in rows[:8]]
    write_rows(tmp_path / "other.jsonl", renamed)
    other = {"path": "other.jsonl", "weight": 2, "columns": {"chosen": "up", "rejected": "down"}}
    mixture = json.dumps([str(audit.pop("data")), other])
    run("audit", audit | {"data.train": mixture})
    assert sum(row["audit_probability"] is not None for row in lines("out.jsonl")) == 88
    assert "weights are not used" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"to": "pairs.jsonl"}, "exists"),
        ({"folds": 81}, "lower --folds"),
        ({"trainer.devices": 2}, "one device"),
        ({"rm.objective": "steps"}, "judges preferences"),
        ({"data": "rated.jsonl"}, "one response in each row"),
    ],
)
def test_audit_refuses_before_it_trains(changes, message, audit, tmp_path, error_of):
    rated = [{"prompt": "a", "response": f"{n}", "score": n} for n in range(3)]
    write_rows(tmp_path / "rated.jsonl", rated)
    assert message in error_of("audit", *flags(audit | changes))
    assert not Path("runs").exists()


def test_score_keeps_the_replies_that_had_no_score(tmp_path):
    tiny_reward_model().save_pretrained("rm")
    row = {"prompt": "Hm?", "responses": ["a", "b", "c"], "finish_reasons": ["stop"] * 3}
    rows = [row | {"scores": [None, 1, 2]}, row | {"scores": [None] * 3}]
    run("score", {"model": "rm", "data": write_rows(tmp_path / "x.jsonl", rows), "to": "out.jsonl"})
    assert [x["responses"] for x in lines("out.jsonl")] == [["c", "b", "a"], ["a", "b", "c"]]


@pytest.mark.parametrize("prompt", ["Why?", "", [{"role": "user", "content": "Why?"}]])
def test_score_writes_a_file_that_trains(prompt, tmp_path, error_of, monkeypatch):
    monkeypatch.setattr(score, "_ROWS_IN_A_WRITE", 2)
    tiny_reward_model().save_pretrained("rm")
    rows = [{"id": n, "prompt": prompt, "chosen": f"{n}", "rejected": f"not {n}"} for n in range(4)]
    generated = {"responses": ["a", "bb"], "finish_reasons": ["length", "stop"]}
    rows.append({"id": 4, "prompt": prompt or "Hm?"} | generated)
    options = {"model": "rm", "data": write_rows(tmp_path / "rows.jsonl", rows), "to": "out.jsonl"}
    run("score", options)

    found, model = lines("out.jsonl"), RewardModel.from_pretrained("rm")
    assert [row["id"] for row in found] == list(range(5))
    assert found[4]["finish_reasons"] == generated["finish_reasons"]
    for row, record in zip(found, read_records("out.jsonl", PREFERENCE), strict=True):
        scores = model.score(row["prompt"], row["responses"])
        assert row["scores"] == pytest.approx(scores.tolist(), abs=1e-5)
        assert record.responses[0] == row["responses"][scores.argmax()]

    whole = Path("out.jsonl").read_text()
    Path("out.jsonl").write_text("".join(whole.splitlines(keepends=True)[:2]) + '{"id"')
    run("score", options)
    assert Path("out.jsonl").read_text() == whole
    assert "other settings: normalize" in error_of("score", *flags(options), "--normalize")
    assert "the data itself" in error_of("score", *flags(options | {"data": "out.jsonl"}))
    (tmp_path / "mine.jsonl").write_text("{}\n")
    assert "exists" in error_of("score", *flags(options | {"to": "mine.jsonl"}), "--overwrite")

import json
import subprocess
import sys
import time

import pytest

from rwkv_rlhf import Policy
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, PROMPT_ONLY, SUPERVISED
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.storage.replies_file import RepliesFile
from rwkv_rlhf.text import Message
from rwkv_rlhf.text.messages import content
from tests.generation.helpers import script
from tests.helpers import ROOT, flags, run, summary, tiny_reward_model, tiny_rwkv, write_rows

ROWS = [{"question": f"Why {n}?", "answer": f"{n}", "id": n, "meta": {"a": [n]}} for n in range(9)]
OUTPUT = ("scores", "responses", "finish_reasons")
REWARD = """
def length(completions, id):
    return [len(text) + number / 100 for text, number in zip(completions, id)]
"""


def rows_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def generate(tmp_path):
    tiny_rwkv().save_pretrained(tmp_path / "model")
    (tmp_path / "reward.py").write_text(REWARD)
    return {
        "model": tmp_path / "model",
        "data": write_rows(tmp_path / "prompts.jsonl", ROWS),
        "to": tmp_path / "out" / "replies.jsonl",
        "samples": 3,
        "sampling.max_new_tokens": 8,
        "sampling.stop_tokens": list(range(220, 256)),
        "generation.slots": 4,
    }


@pytest.fixture
def scored(generate, tmp_path):
    return generate | {"reward.function": f"{tmp_path}/reward.py:length"}


def test_every_column_is_kept_beside_the_replies_that_policy_gives(scored):
    run("generate", scored)
    settings = {"seed": 0, "max_new_tokens": 8, "stop_tokens": list(range(220, 256))}
    prompts = [row["question"] for row in ROWS]
    groups = Policy.from_pretrained(scored["model"]).generate(prompts, 3, **settings)
    for given, row, replies in zip(ROWS, rows_of(scored["to"]), groups, strict=True):
        assert row == given | {
            "prompt": given["question"],
            "responses": [reply.text for reply in replies],
            "scores": pytest.approx([len(reply.text) + given["id"] / 100 for reply in replies]),
            "finish_reasons": [reply.finish_reason for reply in replies],
        }


def test_the_output_trains_as_it_is(scored, common, tmp_path):
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    run("generate", scored | {"reward.model": tmp_path / "rm", "reward.weights": [0.001, 1]})
    rows, path = rows_of(scored["to"]), str(scored["to"])
    ranked = [sorted(zip(row["scores"], row["responses"], strict=True))[::-1] for row in rows]
    best = [(content(each.prompt), *each.responses) for each in read_records(path, SUPERVISED)]
    ended = [
        [(x, y) for x, y, why in zip(*map(row.get, OUTPUT), strict=True) if why == "stop"]
        for row in rows
    ]
    expected = [(row["question"], max(x)[1]) for row, x in zip(ROWS, ended, strict=True) if x]
    assert best == [(question, text) for question, text in expected if text.strip()]
    groups = [list(record.responses) for record in read_records(path, PREFERENCE)]
    assert groups == [[text for _, text in own] for own in ranked]
    for method in ("sft", "dpo", "rm"):
        options = {"data.train": path, "trainer.max_steps": 1, "output_dir": tmp_path / method}
        run(method, common | options)
        assert summary(tmp_path / method)["step"] == 1


def test_columns_of_the_input_never_stand_in_for_the_replies(generate, monkeypatch):
    given = {"system": "Be brief.", "prompt": "Hi", "chosen": "a", "rejected": "b", "label": False}
    given |= {"responses": ["old"], "input_responses": 1, "scores": [1]}
    script(monkeypatch, b"Hello\0 \0")
    write_rows(generate["data"], [given] * 2)
    run("generate", generate | {"samples": 1, "generation.slots": 1})
    row = rows_of(generate["to"])[0]
    assert (row["prompt"], row["input_responses"], row["input_scores"]) == ("Hi", 1, [1])
    assert row["input_input_responses"] == ["old"] and "scores" not in row
    (record,) = read_records(str(generate["to"]), SUPERVISED)  # the empty one is left out
    assert record.prompt == (Message("system", "Be brief."), Message("user", "Hi"))
    assert record.responses == ("Hello",)
    assert len(read_records(str(generate["to"]), PROMPT_ONLY)) == 2


def test_a_prefill_is_learned_once(generate, monkeypatch):
    prompt = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    script(monkeypatch, b", no\0")
    write_rows(generate["data"], [{"prompt": prompt}])
    run("generate", generate | {"samples": 1})
    (record,) = read_records(str(generate["to"]), SUPERVISED)
    assert (record.prompt, record.responses) == ((Message("user", "Hi"),), ("Well, no",))


def test_a_group_whose_best_is_empty_still_compares(tmp_path):
    row = {"prompt": "q", "responses": [" ", "a"], "finish_reasons": ["stop"] * 2}
    path = write_rows(tmp_path / "rows.jsonl", [row | {"scores": x} for x in ([1, 0], [0, 1])])
    assert [record.responses for record in read_records(str(path), SUPERVISED)] == [("a",)]
    assert len(read_records(str(path), PREFERENCE)) == 2


def test_it_goes_on_from_any_byte(scored, capsys):
    run("generate", scored)
    whole = scored["to"].read_bytes()
    for size in (0, 1, whole.index(b"\n"), whole.index(b"\n") + 1, len(whole) // 2, len(whole)):
        scored["to"].write_bytes(whole[:size])
        run("generate", scored | {"generation.slots": 2})
        assert scored["to"].read_bytes() == whole
    assert "complete already" in capsys.readouterr().err


def test_a_failing_reward_loses_no_finished_line(scored, tmp_path, error_of):
    (tmp_path / "reward.py").write_text(REWARD.replace("/ 100", "/ (8 - number)"))
    assert "ZeroDivisionError" in error_of("generate", *flags(scored), code=1)
    assert 0 < len(kept := rows_of(scored["to"])) < 9
    (tmp_path / "reward.py").write_text(REWARD)
    run("generate", scored)
    rows = rows_of(scored["to"])
    assert rows[: len(kept)] == kept and [row["id"] for row in rows] == list(range(9))


@pytest.mark.slow
def test_killed_on_two_devices_and_resumed_equals_unbroken(generate, tmp_path):
    write_rows(generate["data"], ROWS * 60)
    run("generate", generate | {"to": tmp_path / "unbroken.jsonl"})
    arguments = ["generate", *flags(generate), "--device=cpu", "--device=cpu"]
    command, output = [sys.executable, "-m", "rwkv_rlhf", *arguments], generate["to"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as process:
        while not (output.exists() and output.stat().st_size) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        assert b"Traceback" not in process.stderr.read()  # which ends when the workers have
    assert 0 < output.read_bytes().count(b"\n") < 540
    subprocess.run(command, cwd=ROOT, check=True)
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()


def test_other_settings_are_not_mixed_into_one_file(generate, error_of):
    run("generate", generate)
    before = generate["to"].read_bytes()
    changed = generate | {"sampling.top_k": 2, "samples": 1}
    assert "other settings: samples, sampling.top_k." in error_of("generate", *flags(changed))
    write_rows(generate["data"], ROWS[::-1])
    tiny_rwkv().save_pretrained(generate["model"])
    assert "other settings: model, data." in error_of("generate", *flags(generate))
    assert generate["to"].read_bytes() == before
    run("generate", changed | {"overwrite": True})
    assert [row["id"] for row in rows_of(generate["to"])] == list(range(9))[::-1]


def test_a_users_file_is_never_replaced(generate, error_of):
    run("generate", generate)
    for path in (write_rows(generate["to"], ROWS), generate["data"]):
        before = path.read_bytes()
        arguments = flags(generate | {"to": path, "overwrite": True})
        assert "line 1 is not from generate" in error_of("generate", *arguments)
        assert path.read_bytes() == before


def test_mistakes_are_refused_before_any_work(generate, tmp_path, error_of):
    def refusal(**changes):
        return error_of("generate", *flags(generate | changes))

    assert "holds no records" in refusal(data=write_rows(tmp_path / "none.jsonl", []))
    assert "more than 6 tokens: number 1 (7), 2 (7)" in refusal(max_prompt_tokens=6)
    assert "ids below 256" in refusal(**{"sampling.stop_tokens": [300]})
    assert "cannot be used" in refusal(device="cuda:99")
    assert "is not a file" in refusal(to=tmp_path, model="absent")
    assert "Cannot write" in refusal(to=generate["data"] / "replies.jsonl", model="absent")
    with RepliesFile(generate["to"]).lock():
        assert "Another command is writing" in refusal()
    assert not generate["to"].exists()


@pytest.mark.parametrize(
    ("edit_output", "edit_input", "message"),
    [
        (lambda rows: rows[1:4], list, "Line 1 of"),
        (lambda rows: [rows[0], *rows[:3]], list, "Line 2 of"),
        (lambda rows: rows + rows[:1], list, "Line 10 of"),
        (lambda rows: rows[:4], lambda rows: [x | {"answer": "?"} for x in rows], "in answer,"),
        (lambda rows: rows[:4], lambda rows: [x | {"new": 1} for x in rows], "in new,"),
    ],
)
def test_it_resumes_only_into_an_output_that_matches_its_input(
    generate, error_of, edit_output, edit_input, message
):
    run("generate", generate)
    before = write_rows(generate["to"], edit_output(rows_of(generate["to"]))).read_bytes()
    write_rows(generate["data"], edit_input(ROWS))
    assert message in error_of("generate", *flags(generate))
    assert generate["to"].read_bytes() == before


def test_no_json_holds_nan(generate, tmp_path, capsys):
    write_rows(generate["data"], [{"prompt": "q", "weight": float("nan")}] * 2)
    run("generate", generate)
    write_rows(generate["to"], rows_of(generate["to"])[:1])
    run("generate", generate)  # and null still matches the input's NaN
    assert [row["weight"] for row in rows_of(generate["to"])] == [None, None]
    tiny_reward_model().save_pretrained(tmp_path / "rm")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "response": "a", "x": [1e999]}])
    run("score", {"model": tmp_path / "rm", "data": data, "json": True})
    assert json.loads(capsys.readouterr().out)["record"]["x"] == [None]

"""The inputs in the fixtures' `cases/` folder, which are easy to misread, give the right result."""

import json

import pytest

from rwkv_rlhf.cli import main
from rwkv_rlhf.text.tool_calls import parse_turn
from tests.data.command_output import learned, orders
from tests.helpers import flags, run, tiny_reward_model, tiny_rwkv


@pytest.fixture
def cases(fixtures):
    return fixtures / "cases"


@pytest.fixture
def read(cases, capsys):
    def records(name, task, *options):
        main(
            [
                "data",
                str(cases / name),
                f"--task={task}",
                "--json",
                "--model.tokenizer=bytes",
                *options,
            ]
        )
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return records


def rows_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_each_reply_is_trained_whole_and_alone(read, cases):
    for name, column in [
        ("flag_column.jsonl", "response"),
        ("dialogue_as_reply.jsonl", "response"),
        ("solution_and_answer.jsonl", "solution"),
    ]:
        assert learned(read(name, "sft")) == [row[column] for row in rows_of(cases / name)]
    assert len(learned(read("cut_off_replies.jsonl", "sft"))) == 1
    rows = json.loads((cases / "kto_last_turn.json").read_text())
    assert learned(read("kto_last_turn.json", "kto")) == [
        x["messages"][-1]["content"] for x in rows
    ]
    (record,), (row,) = (
        read("turns_in_a_message.jsonl", "sft"),
        rows_of(cases / "turns_in_a_message.jsonl"),
    )
    assert record["prompt"] == row["messages"][:2]


def test_other_layouts_are_read(read):
    assert len(read("bare_message_lists.jsonl", "sft")) == 2
    reasoned, called, noted = learned(read("typed_parts.jsonl", "sft"))
    assert (
        reasoned.startswith("<think>") and "save_note" in called and "saved" not in called + noted
    )
    (record,) = read("typed_image_part.jsonl", "sft", "--model.vision=scratch")
    assert record["prompt"][0]["images"][0].endswith("teal.png")
    assert [x.count("```json") for x in learned(read("calls_as_answers.json", "sft"))] == [1, 2]
    paths = "--data.columns={chosen: chosen.messages, rejected: reject.messages}"
    for options in ([], [paths]):
        (pair,) = read("wrapped_sides.jsonl", "dpo", *options)
        assert "save_note" in pair["trained"][0] and "Noted. > " in orders([pair])[0]
    for text in learned(read("marker_in_argument.jsonl", "sft")):
        (call,) = parse_turn(text, ["save_note"]).calls
        assert json.loads(call.arguments)["text"].endswith(".")


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("class_labels.jsonl", "sft", "--data.columns '{label: null}'"),
        ("trained_spans.jsonl", "sft", "line 1: in conversations, only a part of a message"),
        ("foreign_template.jsonl", "grpo", "--data.foreign_template text"),
    ],
)
def test_what_is_ambiguous_stops_the_run(cases, error_of, name, task, message):
    assert message in error_of("data", cases / name, f"--task={task}")


def test_answers_are_graded(cases, tmp_path, error_of):
    tiny_rwkv().save_pretrained(tmp_path / "policy")
    options = {"model": tmp_path / "policy", "to": tmp_path / "out.jsonl", "overwrite": True}
    options |= {"sampling.max_new_tokens": 1, "sampling.stop_tokens": list(range(256))}
    options |= {"reward.function": "math"}

    def graded(name, **more):
        run("generate", options | {"data": cases / name} | more)
        return [row["scores"][0] for row in rows_of(options["to"])]

    for name in ("math_answer_line.jsonl", "math_gold_forms.jsonl"):
        assert graded(name) == [row["expected"] for row in rows_of(cases / name)]
    path = {"reward.answer_column": "reward_model.ground_truth"}
    assert graded("nested_answer.parquet", **path) == [1, 0, 1]
    whole = {"data": cases / "nested_answer.parquet", "reward.answer_column": "reward_model"}
    assert "is an object" in error_of("generate", *flags(options | whole))


def test_scores_and_counts(cases, tmp_path, capsys):
    (model := tiny_reward_model()).save_pretrained(tmp_path / "rm")
    chats = json.loads((cases / "score_whole_conversation.json").read_text())["responses"]
    apart = model.score(chats[0][:1], [chat[1]["content"] for chat in chats])
    assert model.score("", chats).tolist() == apart.tolist()
    options = {"model": tmp_path / "rm", "json": True, "report": tmp_path / "eval.html"}
    run("eval", options | {"data": cases / "one_against_many.jsonl"})
    assert json.loads(capsys.readouterr().out)["records"] == 8

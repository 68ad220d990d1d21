"""Thumbs, ratings, masks, reasoning and tools, through `rwkv-rlhf data`."""

import json

import pytest

from tests.data.command_output import learned, orders, pasted
from tests.data.test_layouts import RATED
from tests.text.conversations import TOOLS, assistant, call, result, user


@pytest.mark.parametrize(
    ("column", "up", "down"),
    [
        ("label", True, False),
        ("label", 1, -1),
        ("Label", "1.0", "0.0"),
        ("label", "Yes", "NO"),
        ("kto_tag", True, False),
        ("feedback", "thumbs_up", "Thumbs down"),
        ("thumbs", "👍🏽", "👎🏽"),
        ("rating", "good", "bad"),
        ("score", 1, 0),
        ("label", "+", "-"),
        ("thumbs_up", ":+1:", ":-1:"),
    ],
)
def test_sft_never_learns_a_thumbs_down(data, column, up, down):
    rows = [{"prompt": x, "completion": x, column: label} for x, label in (("a", up), ("b", down))]
    records, message = data(rows, "--task=sft")
    assert learned(records) == ["a"] and "1 left out, as their label marks" in message
    chats = [
        {"messages": [user("q"), assistant(row["prompt"])], column: row[column]} for row in rows
    ]
    assert learned(data(chats, "--task=sft")[0]) == ["a"]


def test_a_label_that_may_be_bad_is_asked_about_and_a_topic_is_not(data):
    rows = [
        {"prompt": x, "completion": x, "label": label}
        for x, label in zip("ab", ("meh", "good"), strict=True)
    ]
    records, message = data(rows, "--task=sft")
    assert records is None and learned(data(rows, "--task=sft", *pasted(message))[0]) == ["b"]
    rows[1]["label"] = "sports"
    records, message = data(rows, "--task=sft")
    assert learned(records) == ["a", "b"] and "whatever its label" in message


def test_ratings_are_never_ignored_in_silence(data):
    records, message = data(RATED, "--task=sft")
    assert records is None and learned(data(RATED, "--task=sft", *pasted(message))[0]) == ["a"]
    assert learned(data(RATED, "--task=sft", "--data.columns={score: null}")[0]) == ["b", "a"]
    rows = [{"prompt": q, "output": x, "quality": n} for q, x, n in ("qa2", "rb1", "qc5")]
    records, message = data(rows, "--task=sft")
    assert learned(records) == ["a", "b", "c"]
    records, message = data(rows, "--task=sft", *pasted(message))
    assert learned(records) == ["b", "c"] and "1 learned whatever their score" in message


def option(text, rating):
    return {"text": text, "rating": rating}


PRM = [
    {"completions": [option("a", 0)], "chosen_completion": 0},
    {
        "completions": [option("x", -1)],
        "chosen_completion": None,
        "human_completion": option("b", None),
    },
    {
        "completions": [option("y", -1), option("z", None)],
        "chosen_completion": None,
        "human_completion": None,
    },
]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completions": ["a", "b"], "labels": [True, False]}, ["a+ b-"]),
        (
            {
                "input": "q Step 1: 1 - 1 ки\nStep 2: 0 + ки",
                "label": "q Step 1: 1 - 1 +\nStep 2: 0 + -",
            },
            ["Step 1: 1 - 1+ Step 2: 0 +-"],
        ),
        ({"question": {"problem": "q"}, "label": {"steps": PRM}}, ["a+ x-", "a+ b+ y-"]),
    ],
)
def test_step_labels_are_recognised_and_never_a_ranking(data, row, expected):
    steps = [record["steps"] for record in data([row])[0]]
    assert [" ".join(x["text"] + "-+"[x["label"]] for x in path) for path in steps] == expected
    assert [record["steps"] for record in data([row], "--task=rm")[0]] == steps
    for command in ("sft", "dpo"):
        records, message = data([row], f"--task={command}")
        assert records is None and "step labels" in message
    assert orders(data([row], "--task=ppo")[0]) == ["q:"]


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"weight": 0}])
def test_a_masked_turn_is_only_context(data, flag):
    masked = [assistant("x", **flag), user("r")]
    rows = [
        {"messages": [user("q"), assistant("a"), user("r"), *masked, assistant("b")]},
        {"prompt": "q", "completion": [*masked, assistant("c"), user("s"), masked[0]]},
    ]
    records, _ = data(rows, "--task=sft")
    assert learned(records) == ["a", "b", "c"] and orders(records) == ["q: a|r|x|r|b", "q|x|r: c"]


def test_openai_and_sharegpt_tools_give_one_conversation(data):
    calls = call("fig")["tool_calls"]
    function = calls[0]["function"]
    calls = [{"function": function | {"arguments": json.dumps(function["arguments"])}}]
    openai = [user("q"), assistant(None, tool_calls=calls), {"role": "tool", "content": "50"}]
    turns = [("human", "q"), ("function_call", json.dumps(function)), ("observation", "50")]
    sharegpt = [{"from": role, "value": text} for role, text in [*turns, ("gpt", "a")]]
    rows = [
        {"messages": [*openai, assistant("a")], "tools": TOOLS},
        {"conversations": sharegpt, "tools": json.dumps([TOOLS[0]["function"]])},
    ]
    (first, second), _ = data(rows, "--task=sft")
    assert first == second and first["prompt"][0]["tools"] == TOOLS
    assert learned([first]) == ['```json\n{"name":"weigh","arguments":{"fruit":"fig"}}\n```', "a"]
    broken = [user("q"), call("x") | {"tool_calls": [{"name": "f", "arguments": "{"}]}, result("")]
    assert "must be JSON" in data([{"messages": broken}], "--task=sft")[1]


def test_earlier_reasoning_is_pointed_out(data):
    rows = [{"messages": [user("q"), assistant("a", thinking="t"), user("r"), assistant("b")]}]
    records, message = data(rows, "--task=sft")
    again, message = data(rows, "--task=sft", *pasted(message))
    assert learned(records) == learned(again) == ["<think>\nt\n</think>\na", "b"] and not message


def test_a_problem_is_the_prompt_and_its_solution_the_reply(data):
    row = {"problem": "q", "solution": "a", "answer": "1"}
    assert orders(data([row])[0]) == ["q: a"] and orders(data([row], "--task=grpo")[0]) == ["q:"]
    for name in ("question", "prompt"):
        assert learned(data([{name: "q", "solution": "a", "answer": "1"}], "--task=sft")[0]) == [
            "a"
        ]
    chat = row | {"messages": [{"role": "system", "content": "s"}, user("q"), assistant("b")]}
    assert orders(data([chat], "--task=grpo")[0]) == ["s|q:"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_the_answer_is_the_reply_where_the_solution_is_empty(data, suffix):
    rows = [{"question": "q", "solution": x, "answer": "12"} for x in (None, "", "3 * 4 = 12")]
    assert learned(data(rows, "--task=sft", suffix=suffix)[0]) == ["12", "12", "3 * 4 = 12"]
    assert data(rows, "--task=sft", "--data.columns={response: solution}", suffix=suffix)[0] is None


def test_a_class_is_no_thumbs_down(data):
    same = [{"prompt": "q", "output": "negative", "label": "negative"}]
    assert learned(data(same, "--task=sft")[0]) == ["negative"]
    rows = [{"prompt": x, "output": x, "label": n} for n, x in enumerate("ab")]
    assert learned(data(rows, "--task=sft", *pasted(data(rows, "--task=sft")[1]))[0]) == ["a", "b"]
    rated = [{"prompt": "q", "output": x, "label": n} for x, n in (("a", 5), ("b", 1))]
    records, message = data(rated, "--task=sft")
    as_ratings = pasted(message.partition("If they are ratings")[2])
    assert records is None and learned(data(rated, "--task=sft", *as_ratings)[0]) == ["a"]


@pytest.mark.parametrize("column", ["spam_label", "is_bad", "rejected", "user_vote", "is_correct"])
@pytest.mark.parametrize("values", [(True, False), (1, 0)])
def test_a_column_with_another_name_is_no_label_until_it_is_named(data, column, values):
    rows = [{"prompt": x, "output": x, column: on} for x, on in zip("ab", values, strict=True)]
    records, message = data(rows, "--task=sft")
    assert learned(records) == ["a", "b"] and f"not used: '{column}'" in message
    if values[0] is True or column not in ("is_bad", "rejected"):
        named = pasted(message)
        assert learned(data(rows, "--task=sft", *named)[0]) == ["a"]
        reversed_ = pasted(message.partition("marks the bad ones")[2])
        assert learned(data(rows, "--task=sft", *named, *reversed_)[0]) == ["b"]


@pytest.mark.parametrize(
    "labels", [(0, 0, 1, 2), ("3", "1", "0", "0"), (-2, -1, 0, 1), (-1, 0, 1, 1)]
)
@pytest.mark.parametrize("task", ["sft", "kto", "rm"])
def test_a_column_is_judged_by_all_its_values(data, labels, task):
    rows = [{"prompt": x, "output": x, "label": n} for x, n in zip("abcd", labels, strict=True)]
    records, message = data(rows, f"--task={task}", "--data.on_error=skip")
    assert records is None and "may be thumbs up or down, but also" in message
    assert data(rows, f"--task={task}", *pasted(message))[0]
    if task == "sft":
        as_classes = pasted(message.partition("If they are classes")[2])
        assert learned(data(rows, "--task=sft", *as_classes)[0]) == [*"abcd"]


def test_ktos_label_covers_the_reply_to_the_last_question(data):
    earlier = [user("q"), assistant("a"), user("r")]
    rows = [
        {"messages": [*earlier, assistant("b")], "label": False},
        {"messages": [*earlier, call("fig"), result("5"), assistant("c")], "label": True},
        {"prompt": "q", "completion": [*earlier[1:], assistant("d")], "label": True},
        {
            "messages": [*earlier, {"role": "system", "content": "s"}, assistant("e")],
            "label": False,
        },
    ]
    records, _ = data(rows, "--task=kto")
    assert orders(records) == ["q|a|r: b", "q|a|r: |5|c", "q|a|r: d", "q|a|r|s: e"]
    assert "a" not in learned(records)


def test_only_a_part_of_a_message_cannot_be_trained(data):
    def row(*flags):
        spans = [{"begin_offset": at, "end_offset": at, "train": x} for at, x in enumerate(flags)]
        return {"messages": [user("q"), assistant("ab", train_detail=spans), assistant("c")]}

    assert "only a part of a message" in data([row(False, True)], "--task=sft")[1]
    for flag in (True, False):  # the one span leaves out the second letter
        assert "only a part of a message" in data([row(flag)], "--task=sft")[1]
    assert learned(data([row(False, False)], "--task=sft")[0]) == ["c"]
    assert "ab" in learned(data([row(True, True)], "--task=sft")[0])[0]
    parts = [{"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}]
    assert "only a part" in data([{"messages": [user("q"), assistant(parts)]}], "--task=sft")[1]


def test_typed_parts_hold_reasoning_and_calls(data):
    function = call("fig")["tool_calls"][0]["function"]
    parts = [
        {"type": "reasoning", "value": "t"},
        {"type": "tool_call", "value": json.dumps(function)},
    ]
    typed, plain = ([user("q"), turn] for turn in (assistant(parts), call("fig", thinking="t")))
    (first, second), _ = data([{"messages": typed}, {"messages": plain}], "--task=sft")
    assert first["trained"] == second["trained"] and "weigh" in first["trained"][0]


def test_parquet_adds_no_arguments_to_a_call(data):
    calls = [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {"b": "x"}}]
    rows = [{"messages": [user("q"), assistant("", tool_calls=[one])]} for one in calls]
    assert data(rows, "--task=sft", suffix="parquet")[0] == data(rows, "--task=sft")[0]


def test_a_column_of_reasoning_and_a_response_that_goes_on_with_the_user(data):
    rows = [{"question": "q", "reasoning_content": "t", "answer": "a", "functions": "f = {}"}]
    assert learned(data(rows, "--task=sft")[0]) == ["<think>\nt\n</think>\na"]
    rows = [{"prompt": [user("q"), assistant("a")], "completion": [user("r"), assistant("b")]}]
    assert orders(data(rows, "--task=sft")[0]) == ["q|a|r: b"]

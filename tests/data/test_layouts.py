"""Public layouts and users' own, through `rwkv-rlhf data`. Each message's option is pasted."""

import json

import pytest

from rwkv_rlhf.cli import main
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, UNPAIRED
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.text import ByteTokenizer, ChatFormat
from rwkv_rlhf.text.tool_calls import parse_turn
from tests.data.command_output import learned, orders, pasted
from tests.helpers import record_of, tiny_reward_model, write_rows
from tests.text.conversations import TOOLS, assistant, hugging_face_format, result, user


def arena(a, b, tie, **turns):
    cells = {name: json.dumps(texts) for name, texts in turns.items()}
    return cells | {"winner_model_a": a, "winner_model_b": b, "winner_tie": tie}


def task(*selected, cancelled=False, names=("prompt", "answer1", "answer2")):
    results = [[{"type": "pairwise", "value": {"selected": side}}] for side in selected]
    annotations = [{"was_cancelled": cancelled, "result": found} for found in results]
    return {"data": dict(zip(names, "qab", strict=True)), "annotations": annotations}


def node(role, text, rank=None, *replies, **fields):
    return {"role": role, "text": text, "rank": rank, "replies": list(replies)} | fields


def as_table(message, parent=None):
    own = message | {"message_id": message["text"], "parent_id": parent}
    below = [row for reply in own.pop("replies") for row in as_table(reply, message["text"])]
    return [own, *below]


AB = {"prompt": "q", "response_a": "a", "response_b": "b"}
SHP = {"history": "q", "human_ref_A": "a", "human_ref_B": "b", "score_A": 1, "score_B": 1}
HELP = {"context": [user("q")], "response1": "a", "response2": "b"}
FOUR = {"question": "q"} | {f"prediction {n}": text for n, text in enumerate("abcd", 1)}
PAIR = {"prompt": "q", "chosen": "a", "rejected": "b"}
FOLLOW_UP = node("prompter", "r", None, node("assistant", "d", 1), node("assistant", "c", 0))
TREE = node(
    "prompter",
    "q",
    None,
    node("assistant", "b", 1, node("prompter", "s", None, node("assistant", "e"))),
    node("assistant", "a", 0, FOLLOW_UP),
    node("assistant", "spam", None, deleted=True),
)
LAYOUTS = {
    "Arena 55k": (
        [
            arena(0, 1, 0, prompt=["q", "r"], response_a=["a", "c"], response_b=["b", "d"]),
            arena(0, 0, 1, prompt=["q"], response_a=["a"], response_b=["b"]),
        ],
        ["q: b|r|d > a|r|c", "q: a = b"],
    ),
    "one column for each winner": ([AB | arena(0, 1, 0)], ["q: b > a"]),
    "as a spreadsheet spells it": (
        [{name.upper(): value for name, value in (AB | arena("0.0", "1.0", "FALSE")).items()}],
        ["q: b > a"],
    ),
    "Arena conversations": (
        [
            {f"conversation_{side}": [user("q"), assistant(side)] for side in "ab"} | {"winner": x}
            for x in ("model_b", "tie (bothbad)", "Both bad")
        ],
        ["q: b > a", "q: a = b", "q: a = b"],
    ),
    "SHP": ([SHP | {"labels": 0}, SHP | {"labels": 1}], ["q: b > a", "q: a > b"]),
    "equal scores": (
        [PAIR | {"score_chosen": 3, "score_rejected": x} for x in (3.0, 1, "?")],
        ["q: a = b", "q: a > b", "q: a > b"],
    ),
    "a pair that is a tie": (
        [
            PAIR | {"label": "tie"},
            PAIR | {"status": "tie"},
            PAIR | {"tie": True},
            PAIR | {"status": 1},
        ],
        ["q: a = b"] * 3 + ["q: a > b"],
    ),
    "HelpSteer3": (
        [HELP | {"overall_preference": x} for x in (-1, 0, 3)],
        ["q: a > b", "q: a = b", "q: b > a"],
    ),
    "FineGrainedRLHF": ([FOUR | {"preference": [2, 2, 2, 0, 2, 2]}], ["q: d > b = c > a"]),
    "distilabel": (
        [{"instruction": "q", "generations": ["a", "b"], "ratings": [1, 2]}],
        ["q: b > a"],
    ),
    "OpenAI": (
        [
            {
                "input": {"messages": [user("q")]},
                "preferred_output": [assistant("a")],
                "non_preferred_output": [assistant("b")],
            }
        ],
        ["q: a > b"],
    ),
    "WebGPT": (
        [
            {
                "question": {"full_text": "q"},
                "answer_0": "a",
                "answer_1": "b",
                "score_0": -1,
                "score_1": 1,
            }
        ],
        ["q: b > a"],
    ),
    "summaries": (
        [
            {
                "info": {"post": None, "article": "q"},
                "summaries": [{"text": "a"}, {"text": "b"}],
                "choice": 1,
            }
        ],
        ["q: b > a"],
    ),
    "Label Studio": (
        [task("right"), task("left", cancelled=True), task(), task("left", "right")],
        ["q: b > a", "q: a = b"],
    ),
    "a nested tree": ([{"prompt": TREE}], ["q: a > b", "q|a|r: c > d"]),
    "a table of messages": (as_table(TREE), ["q: a > b", "q|a|r: c > d"]),
    "two lists": (
        [{"prompt": "q", "chosen": ["a", "b"], "rejected": ["c", "d"]}, PAIR | {"rejected": ["c"]}],
        ["q: a > c", "q: a > d", "q: b > c", "q: b > d", "q: a > c"],
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_public_layout_needs_no_option(data, name):
    rows, expected = LAYOUTS[name]
    assert orders(data(rows)[0]) == orders(data(rows, "--task=rm")[0]) == expected


@pytest.mark.parametrize(
    "name",
    [
        "Arena 55k",
        "SHP",
        "equal scores",
        "a table of messages",
        "a nested tree",
        "WebGPT",
        "OpenAI",
    ],
)
def test_nor_as_csv(data, name):
    rows, expected = LAYOUTS[name]
    rows = [dict.fromkeys(key for row in rows for key in row) | row for row in rows]
    assert orders(data(rows, suffix="csv")[0]) == expected


def test_what_is_left_out_is_counted(data):
    assert "2 left out, as cancelled or not yet annotated" in data(LAYOUTS["Label Studio"][0])[1]
    assert data([task("left", "left", "right", "left")])[0][0]["probability"] == 0.75
    message = data([TREE])[1]
    assert "1 left out, as deleted" in message and "1 left out, as the only reply" in message
    assert learned(data([TREE], "--task=sft")[0]) == ["a", "e", "c"]
    assert learned(data(LAYOUTS["Arena conversations"][0], "--task=sft")[0]) == ["b"]


def test_preferences_that_form_a_cycle_are_read_as_pairs(data):
    row = FOUR | {"preference": [1, 2, 1, 1, 0, 1]}
    a, b, c, d = (FOUR[f"prediction {number}"] for number in range(1, 5))
    records, message = data([row])
    pairs = [f"{a} > {b}", f"{c} > {a}", f"{a} > {d}", f"{b} > {c}", f"{b} = {d}", f"{c} > {d}"]
    assert [line.partition(": ")[2] for line in orders(records)] == pairs
    assert "read as pairs" in message


def test_calls_in_a_column_of_answers_are_the_reply(data):
    calls = [{"name": "weigh", "arguments": {"fruit": fruit}} for fruit in ("fig", "lime")]
    row = {"query": "q", "tools": json.dumps(TOOLS), "answers": json.dumps(calls)}
    for suffix in ("jsonl", "csv"):
        (trained,) = learned(data([row], "--task=sft", suffix=suffix)[0])
        assert [json.loads(x.arguments) for x in parse_turn(trained, ["weigh"]).calls] == [
            call["arguments"] for call in calls
        ]


def test_sides_may_be_objects_that_hold_their_messages(data):
    as_python = {"role": "tool_call", "content": repr({"name": "f", "arguments": '{"on": true}'})}
    chosen = {"messages": [user("q"), as_python, result("r"), assistant("a")]}
    row = {"chosen": chosen, "rejected": {"messages": [user("q"), assistant("b")]}}
    records, _ = data([row], "--task=dpo")
    assert orders(records) == ["q: |r|a > b"] and '{"on":true}' in records[0]["trained"][0]
    other = {side: {"turns": row[side]["messages"]} for side in row}
    assert "the keys turns" in data([other], "--task=dpo")[1]


@pytest.mark.parametrize("layout", ["lines", "array", "indented"])
def test_a_bare_list_of_messages_is_a_conversation(data, layout):
    chats = [[user(x), assistant(x.upper())] for x in "qr"]
    text = {
        "lines": "".join(json.dumps(chat) + "\n" for chat in chats),
        "array": json.dumps(chats),
        "indented": "\n".join(json.dumps(chat, indent=1) for chat in chats),
    }[layout]
    assert orders(data(text, "--task=sft")[0]) == ["q: Q", "r: R"]


def test_advice_on_responses_with_no_scores_works_when_pasted(data):
    for responses in (["a", "b"], [{"text": "a", "by": "x"}, {"text": "b", "by": "y"}]):
        rows = [{"prompt": "q", "answers": responses}]
        assert orders(data(rows, "--task=rm", *pasted(data(rows, "--task=rm")[1]))[0]) == [
            "q: a > b"
        ]


GENERATED = {
    "prompt": "q",
    "responses": ["a", "b", "c"],
    "finish_reasons": ["length", "stop", "length"],
}


@pytest.mark.parametrize("scores", [None, [1, 1], [0, 1], [1, 0]])
def test_equal_replies_keep_their_own_finish_reasons(data, scores):
    row = {"prompt": "q", "responses": ["4", "4"], "finish_reasons": ["stop", "length"]}
    rows = [row | {"scores": scores} if scores else row]
    records, message = data(rows, "--task=sft")
    assert learned(records) == ["4"] and "1 replies left out, as they were cut off" in message
    if scores:
        assert data(rows, "--task=dpo")[0][0]["cut_off"] == [scores == [0, 1], scores != [0, 1]]


@pytest.mark.parametrize("scores", [{}, {"scores": [0.9, 0.8]}, {"scores": [None, 0.8]}])
def test_the_output_of_generate_is_read_from_a_table(data, scores):
    row = {"prompt": "q", "responses": ["It i", "It is 4."], "finish_reasons": ["length", "stop"]}
    assert learned(data([row | scores], "--task=sft", suffix="csv")[0]) == ["It is 4."]


def test_sft_leaves_out_the_replies_that_were_cut_off(data):
    none_ended = GENERATED | {"finish_reasons": ["length"] * 3}
    for scores in ({}, {"scores": [3, 1, 2]}):
        records, message = data([GENERATED | scores, none_ended | scores], "--task=sft")
        assert learned(records) == ["b"] and "5 replies left out, as they were cut off" in message


@pytest.mark.parametrize("name", ["plain", "chat", "qwen3"])
def test_no_end_token_is_trained_after_a_reply_that_was_cut_off(name):
    chat_format = ChatFormat(ByteTokenizer(), name, 2)
    if name == "qwen3":
        chat_format = hugging_face_format(name)
    row = {"prompt": "q", "responses": ["a", "b"], "finish_reasons": ["length", "stop"]}
    for kind in (PREFERENCE, UNPAIRED):
        record = record_of(kind, row | {"scores": [1, 2]})
        ended, cut = (
            chat_format.tokenizer.decode(tokens[tokens[:, 1] == 1, 0].tolist())
            for tokens in encode(record, chat_format, for_reward=False).responses
        )
        assert cut.endswith("a") and ended.endswith(("\0", "<|im_end|>"))
    # A reward model reads its score at the end token, so both keep it.
    whole = record._replace(cut_off=())
    assert str(encode(record, chat_format, True)) == str(encode(whole, chat_format, True))


RATED = [
    {"prompt": "q", "response": x, "helpfulness": n, "correctness": 2} for n, x in enumerate("ba")
]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (RATED, []),
        (
            [{"prompt": "q", "response": x, "Stars given": n} for n, x in enumerate("ba")],
            ["--task=rm"],
        ),
        ([{"prompt": "q", "better_reply": "a", "worse_reply": "b"}], []),
        ([{"Ask": "q", "good": "a", "bad": "b"}], []),
        ([{"item": {"question": "q", "winning answer": "a", "losing answer": "b"}}], []),
        ([{"prompt": "q", "candidates": ["b", "a"], "judge_scores": [1, 2]}], ["--task=dpo"]),
        ([{"prompt": "q", "prediction_1": "b", "prediction_2": "a", "my_vote": "second"}], []),
        ([{"prompt": "q", "responses": ["a", "b"]}], []),
        ([task("left", names=("prompt", "left_text", "right_text"))], []),
    ],
)
def test_the_option_in_a_message_reads_the_file(data, rows, options):
    records, message = data(rows, *options)
    assert not records or not records[0]["responses"]
    assert orders(data(rows, *options, *pasted(message))[0]) == ["q: a > b"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_paths_reach_into_nested_records(data, suffix):
    rows = [{"in": {"q": "q"}, "outs": [{"t": "b"}, {"t": "a"}], "a.b": "c"}]
    option = "--data.columns={prompt: in.q, chosen: outs[1].t, rejected: %s}"
    if suffix == "csv":
        rows[0] |= {"prompt": "unused"}
    assert orders(data(rows, option % "outs[0].t", suffix=suffix)[0]) == ["q: a > b"]
    assert orders(data(rows, option % "a.b", suffix=suffix)[0]) == ["q: a > c"]
    assert "outs[5].t is empty" in data(rows, option % "outs[5].t", suffix=suffix)[1]
    assert "or a JMESPath" in data(rows, option % "outs..t", suffix=suffix)[1]


def test_a_quote_never_merges_rows_in_silence(data):
    table = 'prompt\tchosen\trejected\nq\t"a\tb\nr\tc\td\ns\t1"\te\n'
    for text in (table, table.replace('1"', "1"), table.replace('1"\te', '1\te"')):
        records, message = data(text, suffix="tsv")
        assert records is None and "line 2" in message
        assert orders(data(text, *pasted(message), suffix="tsv")[0])[:2] == [
            'q: "a > b',
            "r: c > d",
        ]
    assert len(data(table, "--data.quoting=true", suffix="tsv")[0]) == 1
    code = 'prompt\tcompletion\nq\t"if x:\n\treturn"\n'
    assert orders(data(code, suffix="tsv")[0]) == ["q: if x:\n\treturn"]


def test_score_takes_unlabelled_candidates_and_keeps_each_rows_columns(tmp_path, capsys):
    model = tiny_reward_model()
    model.save_pretrained(tmp_path / "rm")
    rows = [
        {"id": 7, "prompt": "q", "responses": ["b", "a", "c"]},
        {"prompt": "q", "responses": [{"text": "b"}, {"text": "a"}]},
        {"prompt": "q", "response_a": "b", "response_b": "a"},
        {"prompt": "q", "chosen": ["b"], "rejected": ["a", "c"]},
    ]
    main(
        [
            "score",
            f"--model={tmp_path}/rm",
            f"--data={write_rows(tmp_path / 'x.jsonl', rows)}",
            "--json",
        ]
    )
    found = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [line["record"] for line in found] == rows
    assert all(line["responses"][:2] == ["b", "a"] for line in found)
    expected = model.score("q", ["b", "a", "c"]).tolist()
    for line, count in zip(found, (3, 2, 2, 3), strict=True):
        assert line["scores"] == pytest.approx(expected[:count], abs=1e-5)


def test_a_table_holds_lists_only_where_both_sides_are(data):
    rows = [PAIR | {"chosen": ["a"], "rejected": ["b", "c"]}, PAIR | {"chosen": ["a"]}]
    assert orders(data(rows, suffix="csv")[0]) == ["q: a > b", "q: a > c", "q: ['a'] > b"]


@pytest.mark.parametrize("name", ["Arena 55k", "Arena conversations", "SHP", "Label Studio"])
def test_rl_takes_the_prompts_of_a_layout(data, name):
    assert set(orders(data(LAYOUTS[name][0], "--task=grpo")[0])) == {"q:"}

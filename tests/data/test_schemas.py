import pytest

from rwkv_rlhf.data.files.sources import find_sources
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, PROMPT_ONLY, SUPERVISED
from rwkv_rlhf.data.schemas.reader import Reader, read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text.messages import content
from tests.helpers import record_of, write_rows


def turns(*words, **extra):
    return [
        {"role": ("user", "assistant")[i % 2], "content": x} | extra for i, x in enumerate(words)
    ]


def words(record):
    return record._replace(
        prompt=content(record.prompt), responses=tuple(map(content, record.responses)), columns=None
    )


PAIR, THREE = Record("q", ("a", "b")), Record("q", ("a", "b", "c"))
TWO = {"question": "q", "Response A": "b", "response_b": "a"}
SIDES = {"chosen": "a", "rejected": "b"}
TYPED = [{"role": "user", "content": [{"type": "text", "text": "q"}]}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"input": "q", "chosen": "a", "rejected": "b", "margin": "0,5"},
            PAIR._replace(margin=0.5),
        ),
        ({"prompt": TYPED, "preferred": "a", "alternate": "b"}, PAIR),
        ({"prompt": str(turns("q")), "chosen": "a", "reject": "b"}, PAIR),
        (
            {"system": "s", "question": "q", "chosen": "a", "rejected": "b"},
            PAIR._replace(prompt="s\n\nq"),
        ),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            PAIR,
        ),
        ({"chosen_messages": turns("q", "a"), "rejected_messages": turns("q", "b")}, PAIR),
        ({"messages": turns("q", "a"), "rejected_response": "b"}, PAIR),
        ({"messages": turns("q", "a"), "rejected_messages": turns("q", "b")}, PAIR),
        ({"instruction": "q", "input": "", "output": ["a", "b", "c"]}, THREE),
        (
            {"instruction": "q", "input": "r", "history": [["h", "i"]], "output": ["a", "b"]},
            PAIR._replace(prompt="h\n\ni\n\nq\nr"),
        ),
        ({"prompt": "q", "ranking": '["a", "b", "c"]'}, THREE),
        (
            {"prompt": "q", "responses": ["c", "a", "b"], "scores": [1, 3, 1]},
            Record("q", ("a", "c", "b"), ranks=(0, 1, 1)),
        ),
        (
            {"prompt": "q", "answers": [{"answer": "b", "rank": 2}, {"answer": "a", "rank": 1}]},
            PAIR,
        ),
        ({"prompt": "q", "ranking": "['a' 'b'\n 'c']"}, THREE),
        ({"prompt": "q", "responses": "['b' 'a']", "scores": "[-2. -1.]"}, PAIR),
        ({"prompt": "q", "responses": ["b", "a"], "scores": [0, 1], "ranking": [1, 0]}, PAIR),
        ({"prompt": "q", "chosen": "a", "rejected": "b", "confidence": 0.3, "images": "[]"}, PAIR),
        ({x: str(turns("q", y)).replace("}, {", "}\n {") for x, y in SIDES.items()}, PAIR),
        (TWO | SIDES, PAIR),
        (TWO | {"winner": "model_b"}, PAIR),
        (TWO | {"label": " Response B"}, PAIR),
        (TWO | {"label": "tie"}, Record("q", ("b", "a"), ranks=(0, 0))),
        (TWO | {"probability": 0.25}, PAIR._replace(probability=0.75)),
        (TWO | {"score_a": "-1", "score_b": "2,5"}, PAIR),
        ({"prompt": "q", "response_0": "b", "response_1": "a", "score_0": 0, "score_1": 1}, PAIR),
        ({"prompt": "q", "response_1": "a", "response_2": "b", "score_1": 2, "score_2": 1}, PAIR),
    ],
)
def test_each_schema(row, expected):
    assert words(record_of(PREFERENCE, row)) == expected
    assert words(record_of(SUPERVISED, row)).responses == expected.responses[:1]
    assert words(record_of(PROMPT_ONLY, row)).prompt == expected.prompt


@pytest.mark.parametrize(
    ("label", "meaning"),
    [(1, {0: "first", 1: "second"}), ("2.0", {"2": "second"}), ("No", {False: "second"})],
)
def test_a_number_never_says_who_won_by_itself(label, meaning):
    with pytest.raises(UserError, match=r"does not say whether.*data\.labels"):
        record_of(PREFERENCE, TWO | {"label": label})
    assert record_of(PREFERENCE, TWO | {"label": label}, labels=meaning) == PAIR


def test_any_names_can_be_mapped_and_then_go_first():
    row = {"Ask": "q", "good": "a", "bad": "b", "chosen": "x", "rejected": "y"}
    assert (
        record_of(PREFERENCE, row, columns={"prompt": "ask", "chosen": "good", "rejected": "bad"})
        == PAIR
    )


def test_scored_rows_are_joined_by_their_prompt(tmp_path, capsys):
    rows = [("q", "b", 1), ("other", "x", 5), ("q", "a", 4)]
    path = write_rows(
        tmp_path / "x.jsonl",
        [dict(zip(("prompt", "response", "rating"), x, strict=True)) for x in rows],
    )
    assert read_records(str(path), PREFERENCE) == [PAIR]
    assert "1 dropped" in capsys.readouterr().err


def test_a_prompt_keeps_the_columns_that_a_reward_needs():
    row = {"prompt": turns("q"), "reward_model": {"ground_truth": "4"}}
    assert record_of(PROMPT_ONLY, row).columns == row


@pytest.mark.parametrize(
    ("row", "prompt", "reply"),
    [
        ({"messages": turns("q", "a", "r"), "response": "b"}, "q\n\na\n\nr", "b"),
        ({"prompt": "q", "completion": str(turns("q", "a")[1:])}, "q", "a"),
        ({"prompt": "q", "chosen": '{"from": "x", "to": "y"}'}, "q", '{"from": "x", "to": "y"}'),
    ],
)
def test_the_reply_to_learn(row, prompt, reply):
    assert words(record_of(SUPERVISED, row)) == Record(prompt, (reply,))


def test_a_column_that_has_a_role_but_is_not_read_counts_as_unused(tmp_path):
    path = write_rows(tmp_path / "x.jsonl", [{"prompt": "q", "text": "a"}])
    reader = Reader(find_sources([str(path)]), SUPERVISED, ReadOptions())
    assert len(list(reader)) == 1 and reader.remarks() == ["These columns are not used: 'prompt'."]


def test_replies_of_weight_0_are_not_learned():
    record = record_of(SUPERVISED, {"messages": turns("q", "a", weight=0) + turns("r", "b")})
    assert words(record) == Record("q\n\na\n\nr", ("b",))


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (PREFERENCE, TWO, "nothing says which response won"),
        (PREFERENCE, {"prompt": "q", "responses": ["a", "b"]}, "ranking: responses"),
        (PREFERENCE, TWO | {"chosen": "B", "rejected": "A"}, "label: chosen"),
        (SUPERVISED, TWO | {"preferred": "B"}, "label: preferred"),
        (PREFERENCE, TWO | {"response_c": "c", "label": "a"}, "more than two"),
        (PREFERENCE, {"responses": ["a", "b"], "ranking": [1, 0]}, "or the rank of each"),
        (PREFERENCE, {"prompt": None, "response": "a", "score": 1}, "the prompt is empty"),
        (SUPERVISED, {"prompt": "q", "ranking": "[]"}, "ranking is empty"),
        (SUPERVISED, {"prompt": str(turns("q"))[:-3], "response": "a"}, "cut off"),
        (SUPERVISED, {"messages": turns("q", "a", audios=["x.wav"])}, "has audios"),
        (PREFERENCE, {"responses": ["a", "b"], "scores": [1]}, "not a score for each"),
        (PREFERENCE, {"chosen": "a", "rejected": "b", "margin": "1,234"}, "decimals or thousands"),
        (PREFERENCE, {"chosen": "a", "Chosen": "c", "rejected": "b"}, "the same name"),
        (PREFERENCE, {"chosen": "a", "rejected": "b", "video": ["x.mp4"]}, "has video"),
        (SUPERVISED, {"messages": turns([{"type": "audio"}], "a")}, "type 'audio'"),
        (SUPERVISED, {"messages": turns([{"type": "input_audio"}], "a")}, "type 'input_audio'"),
        (SUPERVISED, {"messages": turns("q", "a", tool_calls=[{}])}, "a tool call needs a name"),
    ],
)
def test_nothing_is_guessed_or_dropped(kind, row, message):
    with pytest.raises(UserError, match=message):
        record_of(kind, row)

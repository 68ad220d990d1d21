import gzip
import json

import pytest

from rwkv_rlhf.data.records import read_records
from rwkv_rlhf.data.schemas import Record, comparison
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.text import Message
from tests.helpers import write_rows

USER, YES, NO = Message("user", "Hi"), Message("assistant", "Yes"), Message("assistant", "No")
CSV = 'prompt,preferred,alternate\n"a, ""b""\nc",007,NA\n,é,null\n'
RECORDS = [Record('a, "b"\nc', ("007", "NA")), Record("", ("é", "null"))]


def read(path, **options):
    return read_records(str(path), comparison, **options)


def dicts(*messages):
    return [each._asdict() for each in messages]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": dicts(USER), "chosen": dicts(YES), "rejected": dicts(NO)},
        {"chosen": dicts(USER, YES), "rejected": dicts(USER, NO)},
        {"prompt": "Hi", "chosen": dicts(USER, YES), "rejected": dicts(USER, NO)},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
    ],
)
def test_conversations(row):
    assert comparison(row) == Record((USER,), ((YES,), (NO,)))


def test_conversations_that_part_before_the_last_reply():
    record = comparison({"chosen": dicts(USER, YES, USER, NO), "rejected": dicts(USER, YES)})
    assert record == Record((USER,), ((YES, USER, NO), (YES,)))


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        gzip.compress(CSV.encode()),
        CSV.replace("\n", "\r\n").encode(),
        ("\n" + CSV + ",,\n\n").encode(),
        ' Prompt ;CHOSEN;reject\n"a, ""b""\nc";007;NA\n;é;null'.encode(),
    ],
)
def test_csv_as_people_save_it(tmp_path, data):
    (tmp_path / "pairs.csv").write_bytes(data)
    assert read(tmp_path / "pairs.csv") == RECORDS


def test_every_bad_record_is_named_by_line_and_cause(tmp_path, capsys):
    good = {"chosen": "a", "rejected": "b"}
    rows = [
        good,
        {"chosen": "a"},
        good | {"chosen": 7},
        good | {"margin": "wide"},
        good | {"prompt": [{"role": "wizard", "content": "x"}]},
        good | {"rejected": "\ud83d"},
        ["a", "b"],
    ]
    path = write_rows(tmp_path / "pairs.jsonl", rows)
    path.write_text(path.read_text() + "\n" + json.dumps(good)[:-3])
    with pytest.raises(UserError) as error:
        read(path)
    causes = [
        "pairs.jsonl has 7 bad of 8",
        "2: no column is named rejected",
        "3: in chosen",
        "4: margin",
        "5: in prompt",
        "6: in rejected",
        "7: each line",
        "9: not valid JSON",
    ]
    assert [cause for cause in causes if cause not in str(error.value)] == []
    assert read(path, skip=True) == [Record("", ("a", "b"))]
    assert "7 bad of 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b'chosen,rejected\n"x\ny",z\nx,\n', "line 4: rejected is empty"),
        ("a.csv", b"chosen,rejected\nx,y,z\n", "line 2: 3 cells"),
        ("a.csv", b'chosen,rejected\nx,"y\nx,y\n', "line 2: a quote"),
        ("a.csv", "chosen,rejected\n你好,再见\n".encode("gbk"), "UTF-8"),
        ("a.jsonl", b"", "no records"),
        ("a.jsonl.gz", gzip.compress(b'{"chosen": "a"}')[:-9], "Cannot read"),
        ("a.doc", b"", "format"),
    ],
)
def test_bad_files(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "count", "prompted"), [("ethics", 13738, False), ("hh", 1812, True)]
)
def test_real_preferences(fixtures, name, count, prompted):
    records = read(fixtures / f"data/{name}/train.jsonl.gz")
    assert len(records) == count
    assert {bool(each.prompt) for each in records} == {prompted}

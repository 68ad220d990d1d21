import gzip
import json
from functools import partial

import pytest

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import Message
from tests.helpers import record_of, write_rows

USER, YES, NO = Message("user", "Hi"), Message("assistant", "Yes"), Message("assistant", "No")
CSV = 'prompt,preferred,alternate\n"a, ""b""\nc",007,NA\n,é,null\n'
RECORDS = [Record('a, "b"\nc', ("007", "NA")), Record("", ("é", "null"))]

gzipped = partial(gzip.compress, mtime=0)  # or the tests' ids would differ between workers


def read(path, **options):
    return read_records(str(path), PREFERENCE, ReadOptions(**options))


def dicts(*messages):
    return [message._asdict() for message in messages]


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
    assert record_of(PREFERENCE, row) == Record((USER,), ((YES,), (NO,)))


def test_conversations_that_part_before_the_last_reply():
    record = record_of(
        PREFERENCE, {"chosen": dicts(USER, YES, USER, NO), "rejected": dicts(USER, YES)}
    )
    assert record == Record((USER,), ((YES, USER, NO), (YES,)))


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode(),
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        gzipped(CSV.encode()),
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
        good | {"chosen": True},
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
        "2: no preferences are found",
        "3: in chosen",
        "4: margin",
        "5: in prompt",
        "6: in rejected",
        "7: each record",
        "9: not valid JSON",
    ]
    assert [cause for cause in causes if cause not in str(error.value)] == []
    assert read(path, on_error="skip") == [Record("", ("a", "b"))]
    assert "7 bad of 8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b'chosen,rejected\n"x\ny",z\nx,\n', "line 4: rejected is empty"),
        ("a.csv", b"chosen,rejected\nx,y,z\n", "line 2: 3 cells"),
        ("a.csv", b'chosen,rejected\nx,"y\nx,y\n', "line 2: a quote"),
        ("a.csv", "chosen,rejected\n你好,再见\n".encode("gbk"), "--data.encoding gbk"),
        ("a.jsonl", b"", "no records"),
        ("a.jsonl.gz", gzipped(b'{"chosen": "a"}')[:-9], "Cannot read"),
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
    assert {bool(record.prompt) for record in records} == {prompted}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sharegpt_pairs_en.json", 30),
        ("sharegpt_pairs_zh.json", 30),
        ("typed_content_pairs.jsonl", 10),
        ("ranked_lists_zh.json", 400),
        ("rejected_response.jsonl", 2),
        ("prompt_chosen_reject.csv", 31),
        ("reject_column_empty.csv", "reject is empty"),
        ("unpaired_labels.json", "labelled by itself"),
        ("no_header.csv", "no header.*chosen: 1, rejected: 2"),
    ],
)
def test_real_files(fixtures, name, expected):
    path = fixtures / "data/formats" / name
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            read(path)
        return
    records = read(path)
    assert len(records) == expected and all(record.prompt for record in records)
    if name.startswith("ranked"):
        outputs = [tuple(row["output"]) for row in json.loads(path.read_text())]
        assert [record.responses for record in records] == outputs


def test_the_real_file_with_no_header(fixtures):
    records = read(fixtures / "data/formats/no_header.csv", columns={"chosen": 1, "rejected": 2})
    assert len(records) == 40 and records[3].responses[0] == "I cooked breakfast."

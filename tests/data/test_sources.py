import csv
import gzip
import io
import json
import random

import datasets
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from rwkv_rlhf.data.files import json_rows, rows
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from tests.helpers import write_rows

HEADER = ["prompt", "chosen", "rejected", "margin"]
BITS = [
    "007",
    "NA",
    "null",
    "a,b",
    "x;y",
    '"',
    "\t",
    "\n",
    " ",
    "é",
    "好",
    "🙂",
    "1e5",
    "[]",
    "|",
    "\u2028",
]
GOOD = {"chosen": "a", "rejected": "b"}


def read(*paths, held_out=False, **options):
    return read_records(
        list(map(str, paths)), PREFERENCE, ReadOptions(**options), held_out=held_out
    )


def table(rng):
    def cell():
        return rng.choice(BITS[:3]) + "".join(rng.choices(BITS, k=rng.randrange(4)))

    return [[cell(), cell(), cell(), rng.randrange(9) / 4] for _ in range(rng.randint(1, 30))]


def as_people_lay_it_out(rng, cells):
    header = [rng.choice([name, name.upper(), f" {name.title()} "]) for name in HEADER]
    above = rng.choice([[], [["Our preferences, 2026"], []], [["Export", "v2"]]])
    return [*above, header, *(x for row in cells for x in [row, *[[]] * (rng.random() < 0.2)])]


def encoded(rng, text):
    text = text.replace("\n", rng.choice(["\n", "\r\n"]))
    data = text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]))
    return gzip.compress(data) if rng.random() < 0.3 else data


def save_csv(rng, cells, path):
    delimiter, text = rng.choice(",;\t"), io.StringIO()
    cells = [
        [*row[:3], str(row[3]).replace(".", "," if delimiter == ";" else ".")] for row in cells
    ]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(
        as_people_lay_it_out(rng, cells)
    )
    path.write_bytes(encoded(rng, text.getvalue()))


def save_json(rng, cells, path):
    objects = [dict(zip(HEADER, row, strict=True)) for row in cells]
    style = {"ensure_ascii": rng.random() < 0.5}
    texts = [
        "\n\n".join(json.dumps(item, **style) for item in objects),
        "\n".join(json.dumps(item, indent=2, **style) for item in objects),
        json.dumps(objects, indent=rng.choice([None, 0, 2]), **style),
        json.dumps({"version": 1, "data": objects}, indent=rng.choice([None, 2]), **style),
    ]
    path.write_bytes(encoded(rng, rng.choice(texts)))


def save_xlsx(rng, cells, path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("Data")
    for row in as_people_lay_it_out(rng, cells):
        sheet.append(row)
    book.save(path)


def save_parquet(rng, cells, path):
    parquet.write_table(
        pyarrow.Table.from_pylist([dict(zip(HEADER, x, strict=True)) for x in cells]), path
    )


SAVERS = {"csv": save_csv, "tsv": save_csv, "json": save_json, "jsonl": save_json}
SAVERS |= {"xlsx": save_xlsx, "parquet": save_parquet}


@pytest.mark.parametrize("suffix", SAVERS)
def test_however_it_is_saved_the_records_are_the_same(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(json_rows, "_PIECE", 700)
    for seed in range(40):
        rng, path = random.Random(seed), tmp_path / f"{seed}.{suffix}"
        SAVERS[suffix](rng, cells := table(rng), path)
        assert read(path) == [Record(x[0], (x[1], x[2]), x[3]) for x in cells], seed


@pytest.mark.parametrize("suffix", SAVERS)
def test_damage_is_a_message_and_never_a_crash(tmp_path, suffix):
    for seed in range(60):
        rng, path = random.Random(seed), tmp_path / f"{seed}.{suffix}"
        SAVERS[suffix](rng, cells := table(rng), path)
        data = path.read_bytes()
        at = rng.randrange(len(data))
        path.write_bytes(data[:at] + rng.choice([b"", rng.randbytes(3) + data[at + 3 :]]))
        try:
            assert len(read(path)) <= len(cells) + 1
        except UserError as error:
            assert path.name in str(error)


def test_a_legacy_encoding_and_a_very_long_cell(tmp_path):
    (tmp_path / "x.csv").write_bytes(f"chosen,rejected\n你好,{'x' * 10**6}\n".encode("gbk"))
    assert read(tmp_path / "x.csv", encoding="gbk") == [Record("", ("你好", "x" * 10**6))]


def test_several_files_and_a_glob(tmp_path):
    for name in "bac":
        write_rows(tmp_path / f"{name}.jsonl", [GOOD | {"prompt": name}])
    assert [x.prompt for x in read(tmp_path / "[ab].jsonl", tmp_path / "c.jsonl")] == list("abc")
    write_rows(tmp_path / "b.jsonl", [GOOD, {}])
    with pytest.raises(UserError, match=r"b\.jsonl, line 2"):
        read(tmp_path / "*.jsonl")


def test_two_sheets_of_data_are_not_guessed_between(tmp_path):
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Later")):
        sheet.append(["chosen", "rejected"])
        sheet.append([sheet.title, 7])
    sheet["B2"].number_format = "000"
    book.save(tmp_path / "x.xlsx")
    with pytest.raises(UserError, match="Sheet, Later"):
        read(tmp_path / "x.xlsx")
    assert read(f"{tmp_path}/x.xlsx#Later") == [Record("", ("Later", "007"))]


def test_a_saved_data_set_and_its_splits(tmp_path):
    splits = {
        x: datasets.Dataset.from_list([GOOD | {"prompt": x}]) for x in ("train", "test", "odd")
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    found = [read(tmp_path), read(tmp_path, held_out=True), read(f"{tmp_path}#odd")]
    assert [records[0].prompt for records in found] == list(splits)
    with pytest.raises(UserError, match="train, test, odd"):
        read(f"{tmp_path}#dev")


def test_a_repository_with_subsets_as_the_hub_has_them(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (repository := tmp_path / "repository").mkdir()
    configs = []
    for subset in ("one", "two"):
        files = [{"split": x, "path": f"{subset}-{x}.jsonl"} for x in ("train", "test")]
        configs.append({"config_name": subset, "data_files": files})
        for file in files:
            write_rows(repository / file["path"], [GOOD | {"prompt": file["path"]}])
    (repository / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert read(f"{repository}#two/test")[0].prompt == "two-test.jsonl"
    with pytest.raises(UserError, match="SUBSET/SPLIT"):
        read(repository)
    with pytest.raises(UserError, match="Cannot load the data set owner/absent"):
        read("owner/absent")

    asked, load = [], datasets.load_dataset

    def from_the_hub(name, subset, revision):
        asked.append((name, revision))
        return load(str(repository), subset)

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    assert read("owner/name@refs/pr/3#two/test")[0].prompt == "two-test.jsonl"
    assert asked == [("owner/name", "refs/pr/3")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "x.jsonl",
            json.dumps(GOOD) + '\n{"x": ' + "[" * 70 + "]" * 70 + "}",
            "line 2: it is nested",
        ),
        ("x.json", "[" * 10**6, "nested more than 64"),
        ("x.jsonl", json.dumps(GOOD) + "\n" + "x" * 10**6, "line 2: it is longer than"),
        ("x.json", '[{"chosen": "' + "x" * 10**7, "longer than"),
        ("x.json", json.dumps([GOOD, GOOD])[:-1], "cut off"),
        ("x.jsonl", '{"chosen": "a", "chosen": "c", "rejected": "b"}', "same key twice"),
    ],
    ids=range(6),
)
def test_limits(tmp_path, monkeypatch, name, text, message):
    for module in (rows, json_rows):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 10**5)
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)

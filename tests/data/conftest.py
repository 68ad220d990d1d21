import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from rwkv_rlhf.cli import main
from tests.helpers import write_rows


@pytest.fixture
def data(tmp_path, capsys):
    """Returns the records and the messages. The records are None if the file is refused."""

    def read(rows, *options, suffix="jsonl"):
        path = tmp_path / f"rows.{suffix}"
        if isinstance(rows, str):
            path.write_text(rows)
        elif suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        elif suffix == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
        else:
            write_rows(path, rows)
        try:
            main(["data", str(path), "--json", "--model.tokenizer=bytes", *options])
        except SystemExit as stop:
            assert stop.code == 2
            return None, capsys.readouterr().err
        out, err = capsys.readouterr()
        return list(map(json.loads, out.splitlines())), err

    return read

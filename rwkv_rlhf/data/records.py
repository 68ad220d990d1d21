"""Checks every row of a file before any is used."""

from collections.abc import Callable, Mapping
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.data.files import read_rows
from rwkv_rlhf.data.schemas import Record
from rwkv_rlhf.errors import UserError, some

Schema = Callable[[Mapping[str, Any]], Record]


def read_records(source: str, schema: Schema, skip: bool = False) -> list[Record]:
    records = []
    problems: dict[str, list[str]] = {}  # the lines of each cause
    for row in read_rows(source):
        try:
            if row.problem:
                raise UserError(row.problem)
            records.append(schema(row.values))
        except UserError as error:
            problems.setdefault(str(error), []).append(str(row.line))
    if problems:
        count = sum(map(len, problems.values()))
        causes = [f"line {some(lines, 10)}: {cause}" for cause, lines in problems.items()]
        report = f"{source} has {count:,} bad of {count + len(records):,} records:\n  "
        report += some(causes, 20, "\n  ")
        if not records:
            raise UserError(report)
        if not skip:
            raise UserError(f"{report}\nMend them, or leave them out with --data.on_error skip.")
        console.say(f"{report}\nThey are left out.", "yellow")
    if not records:
        raise UserError(f"{source} holds no records.")
    return records

"""Reads the rows to audit, splits them into folds, and finds those that repeat a pair."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwkv_rlhf import console
from rwkv_rlhf.data.files.rows import Row
from rwkv_rlhf.data.files.sources import Source
from rwkv_rlhf.data.files.trees import flatten_trees
from rwkv_rlhf.data.record import Record, comparisons
from rwkv_rlhf.data.schemas.definitions import RATED
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.schemas.reader import ControlTokens, Reader
from rwkv_rlhf.data.tokenized.split import linked_groups, split_keys, text_key
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.support.json_files import to_json


class AuditedRow(NamedTuple):
    """A row of the data, and the records that it gives. A row that is left out gives none."""

    source: Source
    row: Row
    records: list[Record]

    @property
    def place(self) -> str:
        """Says where the row is, such as "line 7"."""
        return f"{self.source.unit} {self.row.line}"

    def pairs(self) -> Iterator[tuple[int, int, int]]:
        """Yields the hashes of the prompt, the winner and the loser of each pair that is no tie."""
        for record in self.records:
            prompt, keys = text_key(record.prompt), list(map(text_key, record.responses))
            for i, j, chance in comparisons(len(keys), record.ranks, record.probability):
                if chance > 0.5 and keys[i] != keys[j]:
                    yield prompt, keys[i], keys[j]


class HeldRows(Source):
    """Some rows of a source, in memory. They are read as they would be from the source itself."""

    def __init__(self, source: Source, rows: Sequence[Row]) -> None:
        self.name, self.unit, self.folder = source.name, source.unit, source.folder
        self.is_table, self.columns, self._rows = source.is_table, source.columns, rows
        self.position = source.position

    def rows(self, options: ReadOptions) -> Iterator[Row]:
        return iter(self._rows)

    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.is_table} {self.columns} {self.folder.absolute()}".encode())
        for row in self._rows:
            digest.update(to_json(row.values).encode())
        return digest.hexdigest()


def read_rows(
    sources: Sequence[Source], options: ReadOptions, control_tokens: ControlTokens
) -> list[AuditedRow]:
    """Returns all rows of the sources, in order. Raises UserError for bad ones, as `rm` would."""
    held = [HeldRows(x, list(flatten_trees(x.rows(x.own_options(options))))) for x in sources]
    rows = [AuditedRow(source, row, []) for source in held for row in source.rows(options)]
    by_values = {id(each.row.values): each for each in rows}
    reader = Reader(held, PREFERENCE, options, True, control_tokens)
    records = [record for _, record in reader]
    if left_out := reader.check_bad_records():
        console.info(left_out, "yellow")
    if any(schema.startswith(RATED) for schema in reader.schemas):
        raise UserError(
            f"{reader.name} has one response in each row, and audit judges the comparison within a "
            "row. Give each prompt one row, with the lists `responses` and `scores`."
        )
    for record in records:
        by_values[id(record.columns)].records.append(record)
    return rows


def as_sources(rows: Sequence[AuditedRow]) -> list[Source]:
    """Returns sources from which a training run reads exactly these rows."""
    by_source: dict[Source, list[Row]] = {}
    for each in rows:
        by_source.setdefault(each.source, []).append(each.row)
    return [HeldRows(source, own) for source, own in by_source.items()]


def assign_folds(rows: Sequence[AuditedRow], count: int, seed: int) -> list[list[int]]:
    """Returns the indices of the rows in each fold. Rows that give no record are in no fold.

    Rows that share a prompt, or a response if they have no prompt, are in the same fold.
    """
    used = [index for index, each in enumerate(rows) if each.records]
    keys = (
        (at, key)
        for at, index in enumerate(used)
        for record in rows[index].records
        for key in split_keys(record)
    )
    groups: dict[Any, list[int]] = {}
    for index, group in zip(used, linked_groups(len(used), keys), strict=True):
        groups.setdefault(group, []).append(index)
    if len(groups) < count:
        raise UserError(
            f"{count} folds need {count} different prompts, and the data has {len(groups)}. Add "
            "data, or lower --folds."
        )
    members = list(groups.values())
    shuffled = [members[at] for at in np.random.default_rng(seed).permutation(len(members))]
    folds: list[list[int]] = [[] for _ in range(count)]
    for indices in sorted(shuffled, key=len, reverse=True):
        min(folds, key=len).extend(indices)
    return list(map(sorted, folds))


def find_repeats(rows: Sequence[AuditedRow]) -> dict[str, list[tuple[int, int]]]:
    """Returns the rows that repeat a pair of an earlier row, as (earlier index, own index).

    `duplicates` have the same winner, and `contradictions` the other. White space does not count.
    """
    first: dict[tuple[int, int, int], int] = {}
    found: dict[str, dict[int, int]] = {"duplicates": {}, "contradictions": {}}
    for index, each in enumerate(rows):
        for prompt, winner, loser in each.pairs():
            if (earlier := first.setdefault((prompt, winner, loser), index)) != index:
                found["duplicates"].setdefault(index, earlier)
            if (earlier := first.get((prompt, loser, winner), index)) != index:
                found["contradictions"].setdefault(index, earlier)
    return {kind: [(x, index) for index, x in own.items()] for kind, own in found.items()}

"""Turns rows into records, and keeps account of those that are bad."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.data.columns import Fields, check_roles
from rwkv_rlhf.data.kinds import BY_TASK, MAX_RANKED, PREFERENCE, TOO_MANY_RANKED, DatasetKind
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas import RATED, SCHEMAS, sort_by_score
from rwkv_rlhf.data.sources import Source, find_sources
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import Text

Place = tuple[int, int]  # the source's number, and the line


class Reader:
    """Yields the records of some sources, and collects the problems of bad ones."""

    def __init__(
        self, sources: Sequence[Source], kind: DatasetKind, options: ReadOptions, keep: bool = False
    ) -> None:
        """With `keep`, each record holds its row."""
        check_roles(options)
        self.sources, self.kind, self.options, self.keep = sources, kind, options, keep
        self.name = join_first([source.name for source in sources], 3)
        self.schemas, self.notes = Counter[str](), Counter[str]()
        self._columns: dict[str, Any] = {}  # as an ordered set
        self._read: set[str] = set()
        self._rows = self._unprompted = 0
        self._problems: dict[tuple[int, str], list[int]] = {}  # the lines of each cause

    def __iter__(self) -> Iterator[tuple[Place, Record]]:
        rated: dict[Text, list[tuple[Place, Record, float]]] = {}
        for number, source in enumerate(self.sources):
            rows = console.progress(
                f"Reading {console.escape_controls(source.name)}",
                "rows",
                items=source.rows(self.options),
            )
            for line, values, problem in rows:
                self._rows += 1
                try:
                    if problem:
                        raise UserError(problem)
                    row = Fields(values, self.options)
                    schema = self.kind.schema(row)
                    record = self.kind.finish(SCHEMAS[schema].read(row), row)
                    score = row.number("score") if schema == RATED else 0
                except UserError as error:
                    self.reject((number, line), str(error))
                    continue
                self.schemas[schema] += 1
                self._unprompted += not (record.prompt or record.document)
                self._columns |= values
                self._read.update(record.columns or row.read)
                record = record._replace(columns=values) if self.keep else record
                if schema == RATED and self.kind is PREFERENCE:
                    rated.setdefault(record.prompt, []).append(((number, line), record, score))
                else:
                    yield (number, line), record
        if self._unprompted:
            self.notes["with no prompt"] = self._unprompted
        for same_prompt in rated.values():
            places, records, scores = zip(*same_prompt, strict=True)
            if len(records) > MAX_RANKED:
                for place in places:
                    self.reject(place, TOO_MANY_RANKED)
            elif len(records) > 1:
                responses = tuple(record.responses[0] for record in records)
                yield places[0], sort_by_score(records[0]._replace(responses=responses), scores)
            else:
                self.notes["dropped, the only response to its prompt"] += 1

    @property
    def unused(self) -> list[str]:
        """The columns that no record has taken anything from."""
        return [name for name in self._columns if name not in self._read]

    def reject(self, place: Place, cause: str) -> None:
        """Notes a bad record, for the report."""
        self._problems.setdefault((place[0], cause), []).append(place[1])

    def check_bad_records(self, complete: bool = False) -> str:
        """Raises if a bad record stops the work. Otherwise says which were left out, if any."""
        if not self._rows:
            raise UserError(f"{self.name} holds no records.")
        if not (count := sum(map(len, self._problems.values()))):
            return ""
        everything = self._rows if complete and count < self._rows else 0
        causes = []
        for (number, cause), lines in self._problems.items():
            source = self.sources[number]
            where = f"{source.name}, " * (len(self.sources) > 1) + source.unit
            causes.append(f"{where} {join_first(list(map(str, lines)), everything or 10)}: {cause}")
        report = f"{self.name} has {count:,} bad of {self._rows:,} records:\n  "
        report += join_first(causes, everything or 20, "\n  ")
        if count == self._rows:
            raise UserError(report)
        if count > 10 and not complete:
            task = "".join(f" --task {name}" for name, kind in BY_TASK.items() if kind is self.kind)
            report += f"\n`rwkv-rlhf data FILE{task}` lists them all."
        if self.options.on_error == "stop":
            raise UserError(f"{report}\nFix them, or leave them out with --data.on_error skip.")
        return f"{report}\nThey are left out."


def read_records(
    names: str | Sequence[str],
    kind: DatasetKind,
    options: ReadOptions | None = None,
    keep: bool = False,
    held_out: bool = False,
) -> list[Record]:
    """All records of those sources, in memory."""
    sources = find_sources([names] if isinstance(names, str) else names, held_out)
    reader = Reader(sources, kind, options or ReadOptions(), keep)
    records = [record for _, record in reader]
    if left_out := reader.check_bad_records():
        console.info(left_out, "yellow")
    for note, count in reader.notes.items():
        console.info(f"{reader.name}: {count:,} {note}.")
    if not records:
        raise UserError(f"{reader.name} holds no {kind.name}.")
    return records

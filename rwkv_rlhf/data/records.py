"""Turns rows into records, and keeps account of those that are bad."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.data.columns import Fields, check_roles
from rwkv_rlhf.data.purposes import BY_TASK, COMPARISON, Purpose
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas import RATED, SCHEMAS, by_score
from rwkv_rlhf.data.sources import Source, find_sources
from rwkv_rlhf.errors import UserError, some
from rwkv_rlhf.options.run import ReadOptions
from rwkv_rlhf.text import Text

Place = tuple[int, int]  # the source's number, and the line


class Reader:
    def __init__(
        self, sources: Sequence[Source], purpose: Purpose, options: ReadOptions, keep: bool = False
    ) -> None:
        """With `keep`, each record holds its row."""
        check_roles(options)
        self.sources, self.purpose, self.options, self.keep = sources, purpose, options, keep
        self.name = some([source.name for source in sources], 3)
        self.schemas, self.notes = Counter[str](), Counter[str]()
        self._columns: dict[str, Any] = {}  # as an ordered set
        self._read: set[str] = set()
        self._rows = self._unprompted = 0
        self._problems: dict[tuple[int, str], list[int]] = {}  # the lines of each cause

    def __iter__(self) -> Iterator[tuple[Place, Record]]:
        rated: dict[Text, list[tuple[Place, Record, float]]] = {}
        for number, source in enumerate(self.sources):
            for line, values, problem in source.rows(self.options):
                self._rows += 1
                try:
                    if problem:
                        raise UserError(problem)
                    row = Fields(values, self.options)
                    schema = self.purpose.schema(row)
                    record = self.purpose.finish(SCHEMAS[schema].read(row), row)
                    score = row.number("score") if schema == RATED else 0
                except UserError as error:
                    self.reject((number, line), str(error))
                    continue
                self.schemas[schema] += 1
                self._unprompted += not (record.prompt or record.document)
                self._columns |= values
                self._read.update(record.columns or row.read)
                record = record._replace(columns=values) if self.keep else record
                if schema == RATED and self.purpose is COMPARISON:
                    rated.setdefault(record.prompt, []).append(((number, line), record, score))
                else:
                    yield (number, line), record
        if self._unprompted:
            self.notes["with no prompt"] = self._unprompted
        for rows in rated.values():
            places, records, scores = zip(*rows, strict=True)
            if len(records) > 1:
                responses = tuple(record.responses[0] for record in records)
                yield places[0], by_score(records[0]._replace(responses=responses), scores)
            else:
                self.notes["dropped, the only response to its prompt"] += 1

    @property
    def unused(self) -> list[str]:
        """The columns that no record has taken anything from."""
        return [name for name in self._columns if name not in self._read]

    def reject(self, place: Place, cause: str) -> None:
        self._problems.setdefault((place[0], cause), []).append(place[1])

    def conclude(self, complete: bool = False) -> str:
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
            causes.append(f"{where} {some(list(map(str, lines)), everything or 10)}: {cause}")
        report = f"{self.name} has {count:,} bad of {self._rows:,} records:\n  "
        report += some(causes, everything or 20, "\n  ")
        if count == self._rows:
            raise UserError(report)
        if count > 10 and not complete:
            task = "".join(f" --task {x}" for x, each in BY_TASK.items() if each is self.purpose)
            report += f"\n`rwkv-rlhf data FILE{task}` lists them all."
        if self.options.on_error == "stop":
            raise UserError(f"{report}\nMend them, or leave them out with --data.on_error skip.")
        return f"{report}\nThey are left out."


def read_records(
    names: str | Sequence[str],
    purpose: Purpose,
    options: ReadOptions | None = None,
    keep: bool = False,
    held_out: bool = False,
) -> list[Record]:
    sources = find_sources([names] if isinstance(names, str) else names, held_out)
    reader = Reader(sources, purpose, options or ReadOptions(), keep)
    records = [record for _, record in reader]
    if left_out := reader.conclude():
        console.say(left_out, "yellow")
    for note, count in reader.notes.items():
        console.say(f"{reader.name}: {count:,} {note}.")
    if not records:
        raise UserError(f"{reader.name} holds no {purpose.name}.")
    return records

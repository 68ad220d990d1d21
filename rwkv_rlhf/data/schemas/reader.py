"""Turns rows into records, and reports the rows that are bad."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import groupby

from rwkv_rlhf import console
from rwkv_rlhf.data.files.sources import Source, find_sources
from rwkv_rlhf.data.files.trees import flatten_trees
from rwkv_rlhf.data.record import Place, Record
from rwkv_rlhf.data.schemas.attributes import THUMBS
from rwkv_rlhf.data.schemas.columns import check_roles
from rwkv_rlhf.data.schemas.definitions import MAX_RANKED, RATED, TOO_MANY_RANKED
from rwkv_rlhf.data.schemas.fields import Fields
from rwkv_rlhf.data.schemas.image_columns import attach_images
from rwkv_rlhf.data.schemas.kinds import (
    BY_TASK,
    PREFERENCE,
    SUPERVISED,
    UNPAIRED,
    DatasetKind,
    LeftOut,
    is_single_reply,
)
from rwkv_rlhf.data.schemas.labels import LabelColumns
from rwkv_rlhf.data.schemas.rated_rows import (
    Rated,
    as_ranking,
    best_replies,
    group_by_prompt,
)
from rwkv_rlhf.data.schemas.remarks import ColumnUse
from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.options.data_sources import DataSource
from rwkv_rlhf.options.run import DataOptions, ReadOptions
from rwkv_rlhf.text.image_marks import images_by_digest
from rwkv_rlhf.text.messages import as_messages
from rwkv_rlhf.text.templates.control_tokens import opening_template_mark
from rwkv_rlhf.text.transcripts import as_conversation

ControlTokens = Callable[[], Collection[str]]
"""Returns the model's control tokens. It is called only if a prompt opens with a template."""

_OWN_COLUMNS = (
    "--data.columns applies only to the sources that have no columns of their own. To give a "
    "source its own, write it as {path: FILE, columns: {ROLE: COLUMN}}."
)


class Reader:
    """Yields the records of some sources, and collects the problems of bad ones."""

    def __init__(
        self,
        sources: Sequence[Source],
        kind: DatasetKind,
        options: ReadOptions,
        keep: bool = False,
        control_tokens: ControlTokens = tuple,
    ) -> None:
        """Prepares to read the sources as `kind`. With `keep`, each record also holds its row."""
        for source in sources:
            check_roles(source.own_options(options))
        self.sources, self.kind, self.options, self.keep = sources, kind, options, keep
        self._control_tokens = cache(control_tokens)
        self.name = join_first([source.name for source in sources], 3)
        self.schemas, self.notes = Counter[str](), Counter[str]()
        self.decodes_images = True  # to find bad images; false if workers do that in parallel
        self._column_use: dict[int, ColumnUse] = {}  # by the source's position
        self._rows = 0
        self._problems: dict[tuple[int, str], list[int]] = {}  # the lines of each cause

    def __iter__(self) -> Iterator[tuple[Place, Record]]:
        for _, numbers in groupby(range(len(self.sources)), lambda at: self.sources[at].group):
            yield from self._read_together(list(numbers))

    def _read_together(self, numbers: list[int]) -> Iterator[tuple[Place, Record]]:
        """Yields the records of the sources with these numbers, as if they were one file."""
        held: list[Rated] = []  # rated rows wait here until all rows are read
        for place, row, schema, record in self._records(numbers):
            if self.kind is PREFERENCE and schema == RATED:
                held.append(Rated(place, record, row.number("score")))
            elif self.kind is SUPERVISED and not record.document and is_single_reply(row):
                score = row.number_or_none("score")
                if held or score is not None:  # later rows wait too, to keep the order
                    held.append(Rated(place, record, score))
                else:
                    yield place, record
            else:
                yield place, record
        if self.kind is PREFERENCE:
            yield from self._rankings(held)
        else:
            yield from ((row.place, row.record) for row in best_replies(held, self.notes))

    def remarks(self) -> list[str]:
        """Returns notes about the columns that were not used. Call it after reading all rows."""
        positions: dict[str, list[int]] = {}  # of the sources that each remark is about
        for position, use in self._column_use.items():
            for remark in use.remarks(self.kind, self.notes):
                positions.setdefault(remark, []).append(position)
        remarks = []
        for remark, own in positions.items():
            names = join_first([x.name for x in self.sources if x.position in own], 3)
            remarks.append(remark if len(own) == len(self._column_use) else f"{names}: {remark}")
        return remarks + self._advice_on_columns("".join(remarks))

    def _advice_on_columns(self, message: str) -> list[str]:
        """Returns how to set the columns of one source, if the message's advice would not do so."""
        is_list = any(source.position or source.columns is not None for source in self.sources)
        return [_OWN_COLUMNS] if is_list and "data.columns" in message else []

    def _records(self, numbers: list[int]) -> Iterator[tuple[Place, Fields, str, Record]]:
        learns_thumbs = self.kind is UNPAIRED or THUMBS in self.kind.attributes
        reads_thumbs = learns_thumbs or self.kind is SUPERVISED
        labels = LabelColumns(is_target=learns_thumbs)
        for number in numbers:
            source = self.sources[number]
            options = source.own_options(self.options)
            title = f"Reading {console.escape_controls(source.name)}"
            rows = console.progress(title, "rows", items=source.rows(options))
            for line, values, problem in flatten_trees(rows):
                self._rows += 1
                row = None
                try:
                    if problem:
                        raise UserError(problem)
                    row = Fields(values, options, source.is_table)
                    if reads_thumbs and is_single_reply(row) and not _is_a_document(row):
                        labels.add(row)
                    schema, records = self.kind.read(row)
                    for record in records:
                        self._check_template(record)
                    records = [attach_images(record, row, source.folder) for record in records]
                    for record in records if self.decodes_images else ():
                        images_by_digest(record.prompt, *record.responses)
                    if schema == RATED and self.kind is PREFERENCE:
                        row.number("score")
                except LeftOut as reason:
                    self.notes[str(reason)] += 1
                    records = []
                except UserError as error:
                    self.reject((number, line), str(error))
                    continue
                assert row
                for record in records:
                    self.schemas[f"{schema} ({row.layout.name})" if row.layout else schema] += 1
                    if not (record.prompt or record.document):
                        self.notes["with no prompt"] += 1
                    kept = record._replace(columns=values) if self.keep else record
                    yield (number, line), row, schema, kept
                self.notes += row.notes
                if source.position not in self._column_use:
                    self._column_use[source.position] = ColumnUse(row)
                self._column_use[source.position].add(row)
        labels.check()

    def _check_template(self, record: Record) -> None:
        """Refuses a prompt whose chat template would end up inside the model's own."""
        if self.options.foreign_template == "text" or record.document:
            return
        is_plain = isinstance(self.options, DataOptions) and self.options.template == "plain"
        for text in [record.prompt] if record.prompt else record.responses:
            opening = [turn.content for turn in as_messages(text, "user") if turn.content][:2]
            if not (mark := next(filter(None, map(opening_template_mark, opening)), None)):
                continue
            if isinstance(text, str) and (
                is_plain or (record.prompt and mark in self._control_tokens())
            ):
                continue
            raise UserError(
                f"the prompt opens with {mark:.40}, so it holds a chat template already. Give its "
                "turns as messages, or take it as text with --data.foreign_template text"
            )

    def _rankings(self, rated: Sequence[Rated]) -> Iterator[tuple[Place, Record]]:
        for group in group_by_prompt(rated):
            if len(group) > MAX_RANKED:
                for row in group:
                    self.reject(row.place, TOO_MANY_RANKED)
            elif len(group) > 1:
                yield group[0].place, as_ranking(group)
            else:
                self.notes["dropped, the only response to its prompt"] += 1

    def reject(self, place: Place, cause: str) -> None:
        """Records that the row at `place` is bad, and why, for `check_bad_records` to report."""
        self._problems.setdefault((place[0], cause), []).append(place[1])

    def check_bad_records(self, complete: bool = False) -> str:
        """Reports the bad records, after all rows have been read.

        Raises UserError if no record is valid, or if any is bad and `data.on_error` is `stop`.
        Otherwise returns a list of those that were left out, as text that is empty if there are
        none. With `complete`, the list is not shortened.
        """
        if not self._rows:
            raise UserError(f"{self.name} holds no records.")
        if not (count := sum(map(len, self._problems.values()))):
            return ""
        everything = self._rows if complete and count < self._rows else 0
        causes = []
        for (number, cause), lines in self._problems.items():
            source = self.sources[number]
            where = f"{source.name}, {source.unit}" if len(self.sources) > 1 else source.unit
            causes.append(f"{where} {join_first(list(map(str, lines)), everything or 10)}: {cause}")
        report = f"{self.name} has {count:,} bad of {self._rows:,} records:\n  "
        report += join_first(causes, everything or 20, "\n  ")
        report = "\n".join([report, *self._advice_on_columns(report)])
        if count == self._rows:
            raise UserError(report)
        if count > 10 and not complete:
            task = next(
                (f" --task {name}" for name, kind in BY_TASK.items() if kind is self.kind), ""
            )
            report += f"\n`rwkv-rlhf data FILE{task}` lists them all."
        if self.options.on_error == "stop":
            raise UserError(f"{report}\nFix them, or leave them out with --data.on_error skip.")
        return f"{report}\nThey are left out."


def _is_a_document(row: Fields) -> bool:
    """Tells whether the row is only a plain text with no roles, so that any label is a class."""
    has_reply = not row.names.keys().isdisjoint(("response", "chosen", "messages"))
    return not has_reply and isinstance(as_conversation(str(row.peek("text"))), str)


def read_records(
    names: str | Sequence[DataSource],
    kind: DatasetKind,
    options: ReadOptions | None = None,
    keep: bool = False,
    held_out: bool = False,
    control_tokens: ControlTokens = tuple,
) -> list[Record]:
    """Reads all records of the named sources into a list, and reports those that are left out."""
    sources = find_sources([names] if isinstance(names, str) else names, held_out)
    reader = Reader(sources, kind, options or ReadOptions(), keep, control_tokens)
    records = [record for _, record in reader]
    if left_out := reader.check_bad_records():
        console.info(left_out, "yellow")
    for note, count in reader.notes.items():
        console.info(f"{reader.name}: {count:,} {note}.")
    if not records:
        raise UserError(f"{reader.name} holds no {kind.name}.")
    return records

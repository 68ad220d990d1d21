"""Reads CSV, TSV and xlsx. Every cell is text, so `007`, `NA` and `null` stay as they are."""

import csv
import io
import zipfile
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rwkv_rlhf.data.files.rows import MAX_CHARACTERS, Row, bounded_lines, open_bytes
from rwkv_rlhf.data.schemas.columns import count_known_columns
from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.options.run import ReadOptions

_HEADER_WITHIN = 20  # rows; titles may lie above it
_MAX_UNPACKED_BYTES = 2**32  # bytes in a workbook
_NO_QUOTES = "Add --data.quoting false if quotes are only text in this file"


class Line(NamedTuple):
    """One line of a table: its number, its cells, and any reason why it could not be read."""

    number: int
    cells: Sequence[str]
    problem: str | None = None


def csv_rows(file: TextIO, options: ReadOptions, likeliest: str) -> Iterator[Row]:
    """Returns the rows of a CSV or TSV file, finding the delimiter and header in its first lines.

    `likeliest` is the delimiter that the file's suffix suggests.
    """
    csv.field_size_limit(MAX_CHARACTERS)

    def fit(dialect: tuple[str, bool]) -> tuple[int, bool, int, int]:
        file.seek(0)
        sample = islice(
            _lines(io.StringIO(file.read(2**16)), *dialect, options.quoting), _HEADER_WITHIN
        )
        rows = [line.cells for line in sample if line.cells]
        widths = [len(cells) for cells in rows] or [0]
        header = max(rows, key=lambda cells: count_known_columns(cells, options), default=[])
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        names = count_known_columns(header, options)
        return names, spaced, len(set(widths[:-1])) == 1 < widths[0], len(header) * (names > 0)

    delimiter = max(dict.fromkeys(likeliest + ",;\t|"), key=lambda x: fit((x, False)))
    spaced = fit((delimiter, False))[1]
    file.seek(0)
    return _named(_lines(file, delimiter, spaced, options.quoting), options, ragged=False)


def sheet_rows(path: Path, sheet: str | None, options: ReadOptions) -> Iterator[Row]:
    """Yields the rows of an xlsx sheet, with each cell as text."""
    import openpyxl
    from openpyxl.utils.escape import unescape

    def text(cell: Any) -> str:
        value = cell.value
        if isinstance(value, datetime) and value.time() == time():
            value = value.date()
        if isinstance(value, int) and set(cell.number_format) == {"0"}:  # shown as 007
            value = f"{value:0{len(cell.number_format)}}"
        return "" if value is None else unescape(str(value)).replace("\r\n", "\n")

    def lines(name: str) -> Iterator[Line]:
        book[name].reset_dimensions()  # some writers state them wrongly
        for number, cells in enumerate(book[name].iter_rows(), 1):
            failed = next((str(cell.value) for cell in cells if cell.data_type == "e"), None)
            yield Line(
                number, list(map(text, cells)), failed and f"a cell holds the error {failed}"
            )

    def has_header(name: str) -> bool:
        return any(
            count_known_columns(line.cells, options) for line in islice(lines(name), _HEADER_WITHIN)
        )

    with open_bytes(path) as file:
        try:
            if (
                sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
                > _MAX_UNPACKED_BYTES
            ):
                raise ValueError("it unpacks to more than 4 GiB")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            names = [worksheet.title for worksheet in book.worksheets]
            fitting = [sheet] if sheet else list(filter(has_header, names)) or names
            if len(fitting) > 1 or fitting[0] not in names:
                raise UserError(
                    f"name a sheet, as in {path.name}#{names[0]}; it has {', '.join(names)}"
                )
            yield from _named(lines(fitting[0]), options, ragged=True)
        except UserError:
            raise
        except Exception as error:  # a damaged workbook can fail in any way
            raise UserError(f"it is not a valid workbook: {first_line(error)}") from error


def _lines(file: TextIO, delimiter: str, spaced: bool, quoting: bool | None) -> Iterator[Line]:
    reader = csv.reader(
        bounded_lines(file),
        delimiter=delimiter,
        skipinitialspace=spaced,
        strict=True,
        quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL,
    )
    while True:
        number = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Line(number, [], f"a quote is misplaced or never closed ({error}). {_NO_QUOTES}")
            continue
        if quoting is None and reader.line_num > number and _are_whole_rows(cells, delimiter):
            yield Line(
                number,
                [],
                f"a quote joins lines {number} to {reader.line_num}, which look like rows of their "
                f"own. {_NO_QUOTES}, or --data.quoting true if they are one record",
            )
        else:
            yield Line(number, cells)


def _are_whole_rows(cells: Sequence[str], delimiter: str) -> bool:
    """Tells whether a record that spans several lines looks like rows joined by a stray quote.

    Tabs that indent code, and commas in prose, are not taken for delimiters.
    """
    lines = list(filter(str.strip, delimiter.join(cells).split("\n")))
    is_whole = [line.count(delimiter) + 1 == len(cells) for line in lines]
    if len(lines) < 2 or len(cells) < 2 or lines[-1].startswith(delimiter):
        return False
    if delimiter == "\t":
        return is_whole[0] and is_whole[-1]
    is_prose = any(f"{delimiter} " in line for line in lines)
    return all(is_whole) and len(cells) + len(lines) > 4 and not is_prose


def _named(lines: Iterator[Line], options: ReadOptions, ragged: bool) -> Iterator[Row]:
    """Finds the header, and yields each later line as a row with named cells.

    With `ragged`, a line may leave out empty cells at its end.
    """
    lines = (line for line in lines if line.problem or any(cell.strip() for cell in line.cells))
    if not (first := list(islice(lines, _HEADER_WITHIN))):
        return
    if any(isinstance(column, int) for column in options.columns.values()):
        if count_known_columns(first[0].cells, ReadOptions()) > 1:
            raise UserError("it has a header, so data.columns must give names, not numbers")
        at, header = -1, [str(number + 1) for number in range(len(first[0].cells))]
    else:
        at = max(
            range(len(first)), key=lambda index: count_known_columns(first[index].cells, options)
        )
        header = [cell.strip() for cell in first[at].cells]
    while header and not header[-1]:
        header.pop()
    # A second column of the same name must not hide the first.
    names = [name + " " * header[:index].count(name) for index, name in enumerate(header)]
    width = len(names)
    for number, cells, problem in chain(first[at + 1 :], lines):
        if not problem and (
            any(map(str.strip, cells[width:])) or (len(cells) < width and not ragged)
        ):
            problem = f"{len(cells)} cells, and the header has {width}"
            if any("\n" in cell for cell in cells):
                problem += f". A quote joins it to the next line. {_NO_QUOTES}"
        if problem:
            yield Row(number, {}, problem)
        elif [cell.strip("\ufeff ") for cell in cells[:width]] != header:  # joined files repeat it
            filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            yield Row(number, dict.fromkeys(names) | filled)

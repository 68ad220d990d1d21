"""A row as it lies in a file, and how a text file is opened."""

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from rwkv_rlhf.errors import UserError

# Far above real use. Past them, a file is refused before it can exhaust the memory.
MAX_CHARACTERS, MAX_NESTING = 32_000_000, 64
MAX_BLANK_LINES = 1_100_000  # a spreadsheet may export all of its 1,048,576 rows
TOO_LARGE = f"it is longer than {MAX_CHARACTERS:,} characters"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class Row(NamedTuple):
    """A source's row, before any schema is applied."""

    line: int  # or its number, in a file that has no lines
    values: dict[str, Any]
    problem: str | None = None  # why it could not be read


def open_bytes(path: Path) -> BinaryIO:
    """Opens a file, which may be gzipped."""
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    opened: BinaryIO = opener(path, "rb")
    return opened


def open_text(path: Path, encoding: str | None) -> TextIO:
    """As `open_bytes`, decoded."""
    with open_bytes(path) as file:
        start = file.read(4)
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    unmarked = {(False, True): "utf-16-le", (True, False): "utf-16-be"}
    wide = unmarked.get((start[:1] == b"\0", start[1:2] == b"\0"))
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"data.encoding is {encoding}, which is no text encoding.") from None
    return io.TextIOWrapper(open_bytes(path), encoding=marked or encoding or wide or "utf-8")


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Raises UserError at a line past `MAX_CHARACTERS`, without reading all of it.

    And at more than `MAX_BLANK_LINES` in a row, which a small gzip file can hold without end.
    """
    last_filled = 0
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise UserError(f"line {number}: {TOO_LARGE}")
        if line.strip(" \t\r\n,;"):
            last_filled = number
        elif number - last_filled > MAX_BLANK_LINES:
            raise UserError(f"after line {last_filled}, over {MAX_BLANK_LINES:,} lines are blank")
        yield line

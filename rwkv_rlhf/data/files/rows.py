"""Defines `Row`, and opens data files with limits on their size."""

import gzip
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from rwkv_rlhf.errors import UserError

# These limits are far above real use. They refuse a file before it can exhaust the memory.
MAX_CHARACTERS, MAX_NESTING = 32_000_000, 64
MAX_BLANK_LINES = 1_100_000  # a spreadsheet may export all of its 1,048,576 rows
TOO_LARGE = f"it is longer than {MAX_CHARACTERS:,} characters"


class Row(NamedTuple):
    """A source's row, before any schema is applied."""

    line: int  # the line number, or the row number in a file that has no lines
    values: dict[str, Any]
    problem: str | None = None  # why the row could not be read


def open_bytes(path: Path) -> BinaryIO:
    """Opens a file for reading bytes, and decompresses it if it is gzipped."""
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    opened: BinaryIO = opener(path, "rb")
    return opened


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Opens a file as text. `encoding` applies only if the file has no byte-order mark."""
    with open_bytes(path) as file:
        found = json.detect_encoding(file.read(4))
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(f"data.encoding is {encoding}, which is not a text encoding.") from None
    return io.TextIOWrapper(open_bytes(path), encoding if found == "utf-8" and encoding else found)


def bounded_lines(file: TextIO) -> Iterator[str]:
    """Yields a file's lines, within limits that keep a small gzip file from expanding forever.

    Raises UserError at a line longer than `MAX_CHARACTERS`, without reading all of it, and after
    more than `MAX_BLANK_LINES` consecutive blank lines.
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

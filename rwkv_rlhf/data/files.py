"""Reads a file as rows, each with its line number."""

import codecs
import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from rwkv_rlhf import bundled
from rwkv_rlhf.errors import UserError, first_line, missing


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    problem: str | None = None  # why the line could not be read


def read_rows(source: str) -> Iterator[Row]:
    path = bundled.resolve(source)
    if not path.is_file():
        raise UserError(f"{path} is a folder. Name a file." if path.is_dir() else missing(path))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in _READERS:
        raise UserError(
            f"Cannot tell the format of {path}. Use {', '.join(_READERS)}, or their .gz."
        )
    try:
        with _open(path) as file:
            yield from _READERS[suffix](file)
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from error


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(opener(path, "rb"), encoding="utf-16" if wide else "utf-8-sig")


def _json_lines(file: TextIO) -> Iterator[Row]:
    for line, text in enumerate(file, 1):
        if not text.strip():
            continue
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            yield Row(line, {}, f"not valid JSON ({getattr(error, 'msg', 'too deep')})")
            continue
        if isinstance(value, dict):
            yield Row(line, value)
        else:
            yield Row(line, {}, "each line must be one JSON object")


def _table(file: TextIO) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    first = next((text for text in file if text.strip()), "")
    file.seek(0)
    reader = csv.reader(file, delimiter=max(",;\t", key=first.count), strict=True)
    header: list[str] = []
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(line, {}, f"a quote is misplaced or never closed ({error})")
            continue
        if not any(cell.strip() for cell in cells):
            continue
        if not header:
            header = [cell.strip() for cell in cells]
        elif len(cells) != len(header):
            yield Row(line, {}, f"{len(cells)} cells, and the header has {len(header)}")
        else:
            yield Row(line, {name: cell or None for name, cell in zip(header, cells, strict=True)})


_READERS = {".jsonl": _json_lines, ".csv": _table}

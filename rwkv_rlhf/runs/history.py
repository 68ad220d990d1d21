"""Reads a run's `metrics.csv` and its samples, even if it is still running or was killed."""

import csv
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rwkv_rlhf import console

Metrics = dict[str, float]

_INTEGER_COLUMNS = ("step", "train/skipped")


def read_metrics(path: Path, last_step: float = math.inf) -> list[Metrics]:
    """Returns the rows of a `metrics.csv` file, up to and including `last_step`."""
    header, *lines = _complete_lines(path) or [""]
    columns = next(csv.reader([header.replace("\r", "")]), [])
    return [row for _, row in _parse_lines(path, lines, partial(_parse_row, columns), last_step)]


def read_sample_lines(path: Path, last_step: int) -> list[str]:
    """Returns the raw lines of a file of samples, up to and including `last_step`."""
    return [line for line, _ in _parse_lines(path, _complete_lines(path), json.loads, last_step)]


def as_row(values: Mapping[str, Any]) -> Metrics:
    """Converts a row of metrics to numbers: int for counters such as the step, and else float."""
    return {
        name: int(float(value)) if name in _INTEGER_COLUMNS else float(value)
        for name, value in values.items()
    }


def _parse_row(columns: Sequence[str], line: str) -> Metrics:
    cells = zip(columns, next(csv.reader([line])), strict=True)
    return as_row({name: cell for name, cell in cells if cell})


def _parse_lines(
    path: Path, lines: Sequence[str], parse: Callable[[str], Any], last_step: float
) -> list[tuple[str, Any]]:
    """Returns (line, parsed value) for each line up to `last_step`.

    An unreadable line is skipped with a warning, so that it cannot prevent resuming.
    """
    kept = []
    for line in filter(str.strip, lines):
        try:
            if (parsed := parse(line))["step"] <= last_step:
                kept.append((line, parsed))
        except (ValueError, KeyError, TypeError, OverflowError, csv.Error):
            console.info(
                f"Warning: a line of {path} cannot be read, and is left out: {line!r:.200}",
                "yellow",
            )
    return kept


def _complete_lines(path: Path) -> list[str]:
    """Returns a file's lines, without the unfinished last line that a killed run may leave."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    return [line.decode(errors="replace") + "\n" for line in lines]

"""The JSON Lines output of `generate` and `score`, and the hidden file that stores its settings."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.support.json_files import check_format, read_json, to_json
from rwkv_rlhf.text.messages import Text, as_json

FORMAT_VERSION = 1
_OWN_COLUMNS = ("generation_prompt", "responses", "scores", "finish_reasons")
_MARKER_COLUMN = "finish_reasons"


Columns = Mapping[str, Any] | None


def replies_row(
    columns: Columns,
    prompt: Text,
    responses: Sequence[Text],
    scores: Sequence[float],
    finish_reasons: Sequence[str | None],
) -> dict[str, Any]:
    """Returns a line of the file: the input row's columns, and the replies. NaN is no score."""
    row = _input_columns(columns)
    if row.setdefault("prompt", as_json(prompt)) != as_json(prompt):
        row["generation_prompt"] = as_json(prompt)
    row["responses"] = list(map(as_json, responses))
    if scores:
        row["scores"] = [None if math.isnan(score) else score for score in scores]
    return row | {"finish_reasons": list(finish_reasons)}


def _input_columns(columns: Columns) -> dict[str, Any]:
    """Returns an input row's columns, prefixing `input_` to names that the output uses itself."""
    row = dict(columns or {})
    for name in filter(row.__contains__, _OWN_COLUMNS):
        kept_as = name
        while kept_as in row:
            kept_as = f"input_{kept_as}"
        row[kept_as] = row.pop(name)
    return row


class RepliesFile:
    """The resumable output file of the commands `generate` and `score`.

    It has one line per prompt, in order, so the number of lines says where to resume.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings_path = path.with_name(f".{path.name}.rwkv_rlhf.json")

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Locks the output file. Raises UserError if it is unwritable or already locked."""
        if self.path.exists() and not self.path.is_file():
            raise UserError(f"{self.path} is not a file. Name one with --to.")
        try:
            if self.path.exists():
                self.path.open("ab").close()
            held = FileLock(self.settings_path.with_suffix(".lock")).acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another command is writing {self.path}. Wait for it.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Name another file with --to."
            ) from error
        with held:
            yield

    def prepare(
        self, settings: Mapping[str, Any], inputs: Iterable[Columns], overwrite: bool
    ) -> int:
        """Prepares the file for `append`, and returns the number of prompts already done.

        Unless `overwrite` is set, existing lines are kept. UserError is raised if they were made
        with other `settings`, or differ from `inputs`, the columns of each prompt's row.
        """
        lines, size = self._count_whole_lines()
        if lines and not overwrite:
            self._check_settings(settings)
            self._check_lines(lines, map(_input_columns, inputs))
        else:
            lines = size = 0
        with self.path.open("ab") as file:
            file.truncate(size)  # a kill may have left half a line
        atomic.write_json(self.settings_path, {"format_version": FORMAT_VERSION, **settings})
        return lines

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Appends one line per row. Each row needs `finish_reasons`, which marks a line as ours."""
        lines = [to_json(row, ensure_ascii=False) + "\n" for row in rows]
        # backslashreplace writes a lone surrogate as its JSON escape.
        with (
            atomic.naming_failures(self.path),
            self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            file.writelines(lines)

    def _count_whole_lines(self) -> tuple[int, int]:
        """Returns the number of complete lines and their total size in bytes.

        Raises UserError if the file holds a line that neither command wrote.
        """
        lines = size = 0
        if not self.path.exists():
            return lines, size
        with self.path.open("rb") as file:
            for line in file:
                if not (self.settings_path.exists() and _is_ours(line)):
                    raise UserError(
                        f"{self.path} exists, and line {lines + 1} is not from generate or score. "
                        "Move the file away, or name another with --to."
                    )
                if line.endswith(b"\n"):
                    lines, size = lines + 1, size + len(line)
        return lines, size

    def _check_settings(self, settings: Mapping[str, Any]) -> None:
        stored = {x: hide_in_options(y, x) for x, y in read_json(self.settings_path).items()}
        check_format(self.settings_path, stored.get("format_version"), FORMAT_VERSION)
        # A setting that the stored file lacks, such as a newer option, is not compared.
        changed = [name for name, value in settings.items() if stored.get(name, value) != value]
        if changed:
            raise UserError(
                f"{self.path} was started with other settings: {', '.join(changed)}. Repeat that "
                "command to resume, name another file with --to, or start again with --overwrite."
            )

    def _check_lines(self, count: int, inputs: Iterator[Mapping[str, Any]]) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(islice(file, count), 1):
                given, written = (
                    json.loads(to_json(x)) for x in (next(inputs, {}), json.loads(line))
                )
                names = given.keys() | (written.keys() - {*_OWN_COLUMNS, "prompt"})
                if differing := sorted(
                    x for x in names if given.get(x, ...) != written.get(x, ...)
                ):
                    raise UserError(
                        f"Line {number} of {self.path} does not match prompt {number} of the data, "
                        f"in {join_first(differing)}, so one of them was edited. Undo that, name "
                        "another file with --to, or start again with --overwrite."
                    )


def _is_ours(line: bytes) -> bool:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(b"{") and not line.endswith(b"\n")
    return isinstance(row, dict) and _MARKER_COLUMN in row

"""The JSON Lines output of the `generate` command, and the hidden file that stores its settings."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.support.json_files import check_format, read_json, to_json

FORMAT_VERSION = 1
OWN_COLUMNS = ("generation_prompt", "responses", "scores", "finish_reasons")
_MARKER_COLUMN = "finish_reasons"


class RepliesFile:
    """The resumable output file of the `generate` command.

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
        self, settings: Mapping[str, Any], inputs: Iterable[Mapping[str, Any]], overwrite: bool
    ) -> int:
        """Prepares the file for `append`, and returns the number of prompts already done.

        Unless `overwrite` is set, existing lines are kept. UserError is raised if they were made
        with other `settings`, or differ from `inputs`, the columns copied from each prompt's row.
        """
        lines, size = self._count_whole_lines()
        if lines and not overwrite:
            self._check_settings(settings)
            self._check_lines(lines, iter(inputs))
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

        Raises UserError if the file holds a line that `generate` did not write.
        """
        lines = size = 0
        if not self.path.exists():
            return lines, size
        with self.path.open("rb") as file:
            for line in file:
                if not (self.settings_path.exists() and _is_ours(line)):
                    raise UserError(
                        f"{self.path} exists, and line {lines + 1} is not from generate. Move the "
                        "file away, or name another with --to."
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
                names = given.keys() | (written.keys() - {*OWN_COLUMNS, "prompt"})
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

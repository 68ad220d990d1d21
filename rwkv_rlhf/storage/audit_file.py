"""The JSON Lines output of the `audit` command, and the hidden file that stores its progress."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rwkv_rlhf.errors import UserError, join_first
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.support.json_files import check_format, read_json, to_json

FORMAT_VERSION = 1
PROBABILITY_COLUMN = "audit_probability"


class AuditFile:
    """The output of an audit. Until all folds are done, their results wait in a hidden file."""

    def __init__(self, path: Path, settings: Mapping[str, Any], overwrite: bool) -> None:
        """Reads any earlier progress, and raises UserError if the audit must not write `path`."""
        self.path, self._settings = path, dict(settings)
        self._state_path = path.with_name(f".{path.name}.rwkv_rlhf_audit.json")
        stored = read_json(self._state_path) if self._state_path.exists() else {}
        if stored:
            check_format(self._state_path, stored.get("format_version"), FORMAT_VERSION)
        self._digests: list[str] = stored.get("output_digests", [])
        self._refuse_foreign_output()
        self.folds: list[list[float | None]] = [] if overwrite else stored.get("folds", [])
        earlier = stored["settings"] if self.folds else {}
        # A setting that the stored file lacks, such as a newer option, is not compared.
        if changed := [
            name for name, value in settings.items() if earlier.get(name, value) != value
        ]:
            raise UserError(
                f"{path} was started with other settings: {join_first(changed)}. Repeat that "
                "command to resume, name another file with --to, or start again with --overwrite."
            )
        self._save()  # so that a folder that cannot be written is found before any training

    def add_fold(self, probabilities: list[float | None]) -> None:
        """Stores the results of the next fold."""
        self.folds.append(probabilities)
        self._save()

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Writes the output, with one line for each row."""
        text = "".join(to_json(row, ensure_ascii=False) + "\n" for row in rows)
        data = text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
        self._refuse_foreign_output()
        # The earlier digest stays too, since a kill may leave the earlier output in place.
        self._digests = sorted({*self._digests, hashlib.sha256(data).hexdigest()})
        self._save()
        with atomic.writing(self.path) as staged:
            staged.write_bytes(data)

    def _refuse_foreign_output(self) -> None:
        is_file = self.path.is_file() and not self.path.is_symlink()
        if is_file and hashlib.sha256(self.path.read_bytes()).hexdigest() in self._digests:
            return
        if self.path.exists() or self.path.is_symlink():
            raise UserError(
                f"{self.path} exists, and is not what an earlier audit wrote. Move it away, or "
                "name another file with --to."
            )

    def _save(self) -> None:
        state = {"settings": self._settings, "folds": self.folds, "output_digests": self._digests}
        atomic.write_json(self._state_path, {"format_version": FORMAT_VERSION, **state})

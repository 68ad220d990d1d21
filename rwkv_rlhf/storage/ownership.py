"""Tells the files that we wrote from the user's, which are never deleted or replaced."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from rwkv_rlhf.errors import UserError, join_first

MANIFEST = ".rwkv_rlhf_files.json"


def list_files(folder: Path) -> set[str]:
    """All files and links below it, by their relative paths."""
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in entries}


def manifest_text(names: Iterable[str]) -> str:
    """The content of a folder's manifest, which says that we wrote those entries."""
    return json.dumps({"format_version": 1, "files": sorted(names)}, indent=2) + "\n"


def write_manifest(folder: Path) -> None:
    """For a new folder, all of whose files are ours."""
    (folder / MANIFEST).write_text(manifest_text(list_files(folder)), encoding="utf-8")


def read_manifest(folder: Path, name: str = MANIFEST) -> set[str] | None:
    """None if there is no readable one."""
    try:
        return {*json.loads((folder / name).read_bytes())["files"], name}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def find_foreign_files(folder: Path, without_manifest: Collection[str] = ()) -> list[Path]:
    """What replacing the folder would destroy. `without_manifest` is ours if it has none."""
    if folder.is_symlink() or not folder.is_dir():
        return [folder] if folder.is_symlink() or folder.exists() else []
    ours = read_manifest(folder) or without_manifest
    return [folder / name for name in sorted(list_files(folder).difference(ours))]


def has_mark(path: Path, *marks: str | bytes) -> bool:
    """Tells whether it is a file of ours, by the marks that we write into its first 256 bytes."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return all((mark.encode() if isinstance(mark, str) else mark) in start for mark in marks)


def refuse_foreign_files(paths: Iterable[Path], fix: str) -> None:
    """Raises UserError if there are any."""
    if names := list(map(str, paths)):
        raise UserError(
            f"This would replace what rwkv_rlhf did not write there: {join_first(names)}. {fix}"
        )

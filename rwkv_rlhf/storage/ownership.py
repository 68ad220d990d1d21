"""Tells the files that this package wrote from the user's, which it never deletes or replaces."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from rwkv_rlhf.errors import UserError, join_first

MANIFEST = ".rwkv_rlhf_files.json"


def list_files(folder: Path) -> set[str]:
    """Returns the relative paths of all files and symlinks under `folder`, recursively."""
    entries = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in entries}


def manifest_text(names: Iterable[str]) -> str:
    """Returns the JSON of a manifest, which lists the files that this package wrote in a folder."""
    return json.dumps({"format_version": 1, "files": sorted(names)}, indent=2) + "\n"


def write_manifest(folder: Path) -> None:
    """Writes a manifest that marks every file now in `folder` as written by this package."""
    (folder / MANIFEST).write_text(manifest_text(list_files(folder)), encoding="utf-8")


def read_manifest(folder: Path, name: str = MANIFEST) -> set[str] | None:
    """Returns the names that a folder's manifest lists, and its own, or None if it is
    unreadable."""
    try:
        return {*json.loads((folder / name).read_bytes())["files"], name}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def find_foreign_files(folder: Path, without_manifest: Collection[str] = ()) -> list[Path]:
    """Returns the files at `folder` that this package did not write, and so must not replace.

    If the folder has no manifest, the names in `without_manifest` count as this package's.
    """
    if folder.is_symlink() or not folder.is_dir():
        return [folder] if folder.is_symlink() or folder.exists() else []
    ours = read_manifest(folder) or without_manifest
    return [folder / name for name in sorted(list_files(folder).difference(ours))]


def has_mark(path: Path, *marks: str | bytes) -> bool:
    """Returns whether the first 256 bytes of a regular file contain all of `marks`.

    This is how a file that this package wrote is recognised outside a folder with a manifest.
    """
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return all((mark.encode() if isinstance(mark, str) else mark) in start for mark in marks)


def refuse_foreign_files(paths: Iterable[Path], fix: str) -> None:
    """Raises UserError, with `fix` as its advice, if `paths` lists any user file to be replaced."""
    if names := list(map(str, paths)):
        raise UserError(
            f"This would replace what rwkv_rlhf did not write there: {join_first(names)}. {fix}"
        )

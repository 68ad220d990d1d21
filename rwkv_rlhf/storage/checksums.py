"""Computes and verifies checksums, to detect corrupt files."""

import hashlib
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash


def compute_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Returns a checksum for each of the named files in `folder`.

    `.pt` files are left out if `torch.save` gives them CRCs of their own.
    """
    has_crcs = torch.serialization.get_crc32_options()
    return {
        name: _checksum(folder / name) for name in names if not (has_crcs and name.endswith(".pt"))
    }


def find_damaged_file(
    folder: Path, sizes: Mapping[str, int], checksums: Mapping[str, str]
) -> str | None:
    """Returns the first file in `sizes` that is missing or has changed, or None."""
    for name, size in sizes.items():
        file = folder / name
        try:
            if file.stat().st_size != size or not _is_intact(file, checksums.get(name)):
                return name
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return name
    return None


def _is_intact(file: Path, checksum: str | None) -> bool:
    if checksum:
        return _checksum(file) == checksum
    if file.suffix != ".pt":
        return True
    with file.open("rb") as opened:
        try:
            return zipfile.ZipFile(opened).testzip() is None
        except Exception:  # a damaged header can fail in any way
            return False


def _checksum(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_64).hexdigest()

"""Finds the top-level folders that ship with the package, in a wheel or in a checkout."""

from pathlib import Path

PREFIX = "bundled:"


def folder(name: str) -> Path:
    """Returns the path of a folder that ships with the package, such as `configs` or `cuda`."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def resolve(path: str) -> Path:
    """Converts a string to a path. `bundled:NAME` means the file NAME in the shipped `configs/`."""
    if path.startswith(PREFIX):
        return folder("configs") / path.removeprefix(PREFIX)
    return Path(path).expanduser()

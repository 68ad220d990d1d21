"""Finds the top-level folders that ship with the package, in a wheel or in a checkout."""

from pathlib import Path

PREFIX = "bundled:"


def folder(name: str) -> Path:
    """Such as `configs` or `cuda`."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def resolve(path: str) -> Path:
    """`bundled:NAME` is a file in `configs/`, wherever the package is installed."""
    if path.startswith(PREFIX):
        return folder("configs") / path.removeprefix(PREFIX)
    return Path(path).expanduser()

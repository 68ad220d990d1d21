"""Writes that appear whole or not at all."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from rwkv_rlhf.errors import first_line

_STAGED = ".rwkv_rlhf.partial"
_FAILED_WRITE = re.compile(r"I/O error|IoError|inline_container|PytorchStreamWriter")


def staging_path(target: Path) -> Path:
    """The hidden neighbour in which `target` is prepared. No file of the user's has such a name."""
    return target.with_name(f".{target.name}{_STAGED}")


def remove(path: Path) -> None:
    """A file or a folder, if it exists. A link is not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Removes a file or folder so that no half of it is ever seen under its name."""
    if path.exists():
        remove(staging_path(path))
        remove(path.rename(staging_path(path)))


def flush(path: Path) -> None:
    """Waits until a file, or all files in a folder, are on disk."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def commit(target: Path) -> None:
    """Flushes what was staged to disk, and moves it into place."""
    staged, old = staging_path(target), staging_path(target).with_suffix(".old")
    flush(staged)
    if target.is_dir():  # a rename cannot replace a folder that holds files
        remove(old)
        target.rename(old)
    staged.replace(target)
    remove(old)


@contextmanager
def naming_failures(target: Path) -> Iterator[None]:
    """Raises any failed write as an OSError with a path. A full disk's own error names none."""
    try:
        yield
    except OSError as error:
        if error.filename is None or _STAGED in str(error.filename):
            raise OSError(error.errno, error.strerror or str(error), str(target)) from error
        raise
    except (RuntimeError, SafetensorError) as error:  # of torch.save, and of safetensors
        if not _FAILED_WRITE.search(str(error)):
            raise
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            errno.EIO, getattr(cause, "strerror", first_line(cause)), str(target)
        ) from error


@contextmanager
def writing(target: Path) -> Iterator[Path]:
    """Yields a path at which to make a file or folder. It becomes `target` if all goes well."""
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(staging_path(target))
    try:
        with naming_failures(target):
            yield staging_path(target)
            commit(target)
    finally:
        remove(staging_path(target))


def write_shared(target: Path, write: Callable[[Path], None]) -> None:
    """For a file that several processes may write at once, each with the same content."""
    own = target.with_name(f"{target.name}.{uuid.uuid4().hex}")
    with writing(own) as staged:
        write(staged)
    own.replace(target)


def write_text(target: Path, text: str) -> None:
    """As UTF-8."""
    with writing(target) as path:
        path.write_text(text, encoding="utf-8", newline="")


def write_json(target: Path, value: object) -> None:
    """Indented."""
    write_text(target, json.dumps(value, indent=2) + "\n")

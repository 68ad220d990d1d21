"""Atomic writes: a file or folder is prepared under a temporary name, then renamed into place."""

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
    """Returns the hidden sibling path at which `target` is prepared before it is renamed.

    The suffix names this package, so that the path never collides with a user's file.
    """
    return target.with_name(f".{target.name}{_STAGED}")


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it exists. A symlink is deleted, not followed."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Deletes a file or folder after renaming it, so it is never seen half deleted."""
    if path.exists():
        remove(staging_path(path))
        remove(path.rename(staging_path(path)))


def flush(path: Path) -> None:
    """Calls fsync on a file, or on every file in a folder."""
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())


def commit(target: Path) -> None:
    """Flushes the file or folder at `staging_path(target)` to disk, and renames it to `target`."""
    staged, old = staging_path(target), staging_path(target).with_suffix(".old")
    flush(staged)
    if target.is_dir():  # a rename cannot replace a folder that holds files
        remove(old)
        target.rename(old)
    staged.replace(target)
    remove(old)


@contextmanager
def naming_failures(target: Path) -> Iterator[None]:
    """Re-raises any failed write in the block as an OSError that has a file name.

    The error of a full disk, or of torch or safetensors, names no path, so `target` is used.
    """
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
    """Yields a temporary path at which to create a file or folder.

    It atomically becomes `target` if the block succeeds, and is deleted if the block raises.
    """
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
    """Atomically writes a file that several processes may write at once, with equal content.

    `write` is called with a temporary path that is unique to this call.
    """
    own = target.with_name(f"{target.name}.{uuid.uuid4().hex}")
    with writing(own) as staged:
        write(staged)
    own.replace(target)


def write_text(target: Path, text: str) -> None:
    """Atomically writes text to a file, as UTF-8."""
    with writing(target) as path:
        path.write_text(text, encoding="utf-8", newline="")


def write_json(target: Path, value: object) -> None:
    """Atomically writes a value to a file, as indented JSON."""
    write_text(target, json.dumps(value, indent=2) + "\n")

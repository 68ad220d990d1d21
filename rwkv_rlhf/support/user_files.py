"""Imports a user's Python file under a name that other processes can import too.

A worker that is spawned finds a function by its module's name. So that name holds the file's path,
and this module, which it imports first, knows how to read it.
"""

import hashlib
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # which makes it a package


def import_user_file(path: Path) -> ModuleType:
    """Runs it once for each content that it has had. The path must be absolute."""
    content = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    return import_module(f"{__name__}.file{content}_{os.fsencode(path).hex()}")


class _UserFileFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, last = name.rpartition(".")
        if package != __name__:
            return None
        return spec_from_file_location(name, os.fsdecode(bytes.fromhex(last.partition("_")[2])))


sys.meta_path.append(_UserFileFinder)

"""Imports a user's Python file under a module name that other processes can import too.

A spawned worker finds a pickled function by its module's name. The name is therefore a submodule of
this module, and encodes the file's path. Importing this module installs a finder that decodes the
path.
"""

import hashlib
import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

__path__: list[str] = []  # makes this module a package, so that it can have submodules


def import_user_file(path: Path) -> ModuleType:
    """Imports the Python file at an absolute path. It runs again only if its content changes."""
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

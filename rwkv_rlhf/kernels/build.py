"""Builds a kernel with ninja on first use, and caches the library.

Each build has a folder of its own and ends in one atomic rename. There is no lock, so neither a
second rank nor a build that was killed can make a run wait.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import ninja


class BuildError(RuntimeError):
    """A kernel could not be compiled."""


class Compiler(NamedTuple):
    """A compiler's command, with its flags."""

    command: tuple[str, ...]
    # Arguments that make the compiler print what else a build depends on, for the cache key.
    identify: tuple[str, ...] = ("-dM", "-E", "-x", "c++", os.devnull)  # version and processor

    def using(self, *flags: str) -> "Compiler":
        """Returns a copy of the compiler with `flags` added to its command."""
        return self._replace(command=(*self.command, *flags))


def cpu_compiler() -> Compiler:
    """Returns the C++ compiler, with flags that target this machine's CPU and enable OpenMP."""
    found = next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")
    native = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
    flags = ["-std=c++17", "-O3", native, "-ffp-contract=fast", "-fopenmp", "-fPIC"]
    return Compiler((*shlex.split(os.environ.get("CXX") or found), *flags))


def cuda_compiler(major: int, minor: int) -> Compiler:
    """Returns nvcc, with flags that target GPUs of compute capability `major`.`minor`."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    # Prefer the nvcc from the package's `cuda` extra to one on the PATH.
    places[-2:-2] = map(
        str, sorted(Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin/nvcc"))
    )
    found = next(filter(None, map(shutil.which, places)), "nvcc")
    flags: tuple[str, ...] = ("-std=c++17", "-O3", f"-arch=sm_{major}{minor}", "-Xcompiler=-fPIC")
    libraries = Path(found).parent.parent / "lib"  # pip's toolkit has no lib64, where nvcc looks
    if (libraries / "libcudart_static.a").exists():
        flags += (f"-L{libraries}",)
    return Compiler((found, *flags), ("--version",))


def version(compiler: Compiler) -> str:
    """Returns the line of the compiler's `--version` output that names its version."""
    lines = _run([*compiler.command, "--version"]).splitlines()
    return next((line for line in lines if "release" in line), lines[0])


def load(source: Path, compiler: Compiler) -> ctypes.CDLL:
    """Loads a source file as a shared library, compiling it unless it is cached.

    Raises BuildError if the build fails.
    """
    name = f"{source.stem}-{_fingerprint(source, compiler)}.so"
    cache = _cache()
    if cache:
        with suppress(OSError):  # not built yet, or damaged
            return ctypes.CDLL(str(cache / name))
    try:
        with tempfile.TemporaryDirectory(prefix="build-", dir=cache) as folder:
            built = _compile(source, compiler, Path(folder) / name)
            return ctypes.CDLL(str(built.replace(cache / name) if cache else built))
    except OSError as error:
        raise BuildError(str(error)) from error


def _cache() -> Path | None:
    """Returns the folder of cached kernels, or None if it is not writable.

    Without a cache, each process builds its own kernels.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root / "rwkv_rlhf" / "kernels"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _fingerprint(source: Path, compiler: Compiler) -> str:
    identity = sorted(_run([*compiler.command, *compiler.identify]).splitlines())
    headers = sorted(path for path in source.parent.iterdir() if path.suffix in (".h", ".cuh"))
    texts = [*compiler.command, *identity, *(path.read_text() for path in (source, *headers))]
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:20]


def _compile(source: Path, compiler: Compiler, target: Path) -> Path:
    command = shlex.join([*compiler.command, "-shared", str(source), "-o", target.name])
    rules = (
        f"rule compile\n  command = {command.replace('$', '$$')}\nbuild {target.name}: compile\n"
    )
    (target.parent / "build.ninja").write_text(rules)
    # An environment that was never activated has its ninja off the PATH.
    _run([shutil.which("ninja", path=ninja.BIN_DIR) or "ninja", "-C", str(target.parent)])
    with target.open("rb") as file:
        os.fsync(file.fileno())
    return target


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError as error:
        raise BuildError(f"the compiler {command[0]} is missing") from error
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        lines = (done.stdout + done.stderr).splitlines() or [f"{command[0]} failed"]
        raise BuildError(next((line for line in lines if "error" in line), lines[-1]))
    return done.stdout

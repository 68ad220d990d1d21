"""Chooses a WKV backend: the first that supports the operator and matches the reference."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels.backend import Backend, head_size
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.kernels.check import check, describe_failure, warn_once
from rwkv_rlhf.kernels.chunked import Chunked
from rwkv_rlhf.kernels.cpu import Cpu
from rwkv_rlhf.kernels.cuda import Cuda
from rwkv_rlhf.kernels.triton import Triton

# In the order in which they are tried. The last supports everything, and is not checked.
BACKENDS: dict[str, Backend] = {
    "triton": Triton(),
    "cuda": Cuda(),
    "cpu": Cpu(),
    "chunked": Chunked(),
}

_HOST = torch.device("cpu")
_forced = ("auto", _HOST)  # a backend's name, and the device of the run that named it
_chosen: dict[tuple[object, ...], Backend] = {}


@contextmanager
def force_backend(name: str, device: torch.device) -> Iterator[None]:
    """Restricts a run on `device` to the named WKV backend within the context. `auto` allows all.

    A run on a GPU checks its saved model on the CPU, and there the choice stays automatic.
    """
    global _forced
    before, _forced = _forced, (name, device)
    try:
        yield
    finally:
        _forced = before


def choose_backend(
    version: int, channels: int, dtype: torch.dtype, device: torch.device
) -> Backend:
    """Returns the first WKV backend that supports the arguments and passes its check.

    `channels` is the size of the state's last axis. The choice is cached, and a backend that fails
    causes one warning.
    """
    name, run_device = _forced
    if device == _HOST and run_device != _HOST:
        name = "auto"
    key = (name, version, head_size(version, channels), dtype, device)
    if key not in _chosen:
        _chosen[key] = _first_that_works(*key)
    return _chosen[key]


def find_problem(
    backend: Backend, version: int, size: int, dtype: torch.dtype, device: torch.device
) -> str | None:
    """Builds and checks a backend. Returns None if it works, or else the cause and a remedy."""
    name = backend.description[0].upper() + backend.description[1:]
    try:
        check(backend, version, size, dtype, device)
    except BuildError as error:
        return describe_failure(name, error, backend.advice)
    return None


def _first_that_works(
    name: str, version: int, size: int, dtype: torch.dtype, device: torch.device
) -> Backend:
    fallback = BACKENDS["chunked"]
    if name != "auto":
        backend = BACKENDS[name]
        problem: str | None = f"It cannot run WKV-{version} with heads of {size} on {device}."
        if backend.supports(version, size, device):
            problem = find_problem(backend, version, size, dtype, device)
        if problem:
            raise UserError(f"model.kernel is {name}. {problem} Or set model.kernel to auto.")
        return backend
    problems: list[str] = []
    for backend in BACKENDS.values():
        if backend is fallback:
            problems = problems or [f"There is no native WKV kernel for {device.type} devices."]
        elif not backend.supports(version, size, device):
            continue
        elif problem := find_problem(backend, version, size, dtype, device):
            problems.append(problem)
            continue
        break
    if problems:
        warn_once(f"{' '.join(problems)} Using {backend.description}, which is slower.")
    return backend

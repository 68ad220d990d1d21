"""DeepSpeed builds its optimizers through torch, where a killed build leaves a lock for ever."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OPTIMIZERS = ("cpu_adam", "fused_adam", "cpu_adagrad", "cpu_lion", "fused_lion", "fused_lamb")


@contextmanager
def unlocked(builds: bool = True) -> Iterator[None]:
    """Takes turns by a lock that dies with its process. Any of torch's that is left is stale."""
    if not builds:
        yield
        return
    from filelock import FileLock
    from torch.utils.cpp_extension import _get_build_directory

    root = Path(_get_build_directory(_OPTIMIZERS[0], verbose=False)).parent
    with FileLock(root / "rwkv_rlhf.lock"):
        for name in _OPTIMIZERS:
            (root / name / "lock").unlink(missing_ok=True)
        yield

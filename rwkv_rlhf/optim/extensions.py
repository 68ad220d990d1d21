"""What DeepSpeed's compiled optimizers need to start and to resume reliably."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

_OPTIMIZERS = ("cpu_adam", "fused_adam", "cpu_adagrad", "cpu_lion", "fused_lion", "fused_lamb")


@contextmanager
def extension_build_lock(builds: bool = True) -> Iterator[None]:
    """A killed build leaves torch's lock file, on which the next would wait for ever.

    Builds take turns here by a lock that dies with its process, so any of torch's is stale.
    """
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


def restore_cpu_adam_betas(optimizer: Any) -> None:
    """CPUAdam keeps the powers of its betas in C++, as running products that no checkpoint holds.

    Stepping a scrap tensor as often gives them the very same rounding.
    """
    if not hasattr(optimizer, "ds_opt_adam"):
        return
    group, scrap = optimizer.param_groups[0], torch.zeros(4, 1)
    for step in range(1, max((int(x["step"]) for x in optimizer.state.values()), default=0) + 1):
        settings = (0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"])
        optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, *settings, *scrap)

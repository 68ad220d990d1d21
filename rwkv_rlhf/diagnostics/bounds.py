"""Measures a device's matmul throughput and memory bandwidth, which bound any work's time."""

from typing import NamedTuple

import torch

from rwkv_rlhf.kernels.timing import Work, median_seconds
from rwkv_rlhf.training.throughput import matmul_rate


class Rates(NamedTuple):
    """A device's measured speeds on one large matrix product and on one large copy."""

    flops_per_second: float
    bytes_per_second: float

    def bound(self, work: Work) -> tuple[float, str]:
        """Returns the seconds that the work takes at these rates, and which of them limits it."""
        return max(
            (work.flops / self.flops_per_second, "matmul"),
            (work.bytes_moved / self.bytes_per_second, "bandwidth"),
        )


def measure_rates(device: torch.device, dtype: torch.dtype, copied_bytes: int) -> Rates:
    """Measures a device's rates. `copied_bytes` must be far more than its caches hold."""
    source, target = torch.ones(2, copied_bytes // 4, device=device)
    seconds = median_seconds(lambda: target.copy_(source), device)
    # Training's `time/utilization` uses the same rate, so the two figures can be compared.
    flops = matmul_rate(device, dtype, torch.backends.cuda.matmul.allow_tf32)
    return Rates(flops, (source.nbytes + target.nbytes) / seconds)

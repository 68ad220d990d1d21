"""What the ranks tell each other. Every rank must make the same calls, in the same order."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch import distributed as dist

from rwkv_rlhf.distributed.sharding import all_reduce_sum, full_tensor
from rwkv_rlhf.storage.weights import Weights

T = TypeVar("T")


def all_gather_object(value: T) -> list[T]:
    """Each rank's value, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(flag: bool, device: torch.device) -> bool:
    return bool(all_reduce_sum(torch.tensor(int(flag), device=device)))


def full_state_dict(model: nn.Module, frozen: bool = True) -> Weights:
    """The state dict on the first rank's CPU. Other ranks get nothing.

    What lies whole on the CPU already is not copied.
    """
    first = not dist.is_initialized() or dist.get_rank() == 0
    weights = {}
    for name, parameter in model.state_dict(keep_vars=True).items():
        if frozen or parameter.requires_grad:
            value = full_tensor(parameter)
            if first:
                weights[name] = value.cpu()
    return weights


class MeanMetrics:
    """Means over all that the ranks add between two readings."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, name: str, values: Tensor | float) -> None:
        """Each element counts once. A tensor stays on its device until it is read."""
        total, count = self._sums.get(name, (0.0, 0))
        values = torch.as_tensor(values).detach().float()
        self._sums[name] = (total + values.sum(), count + values.numel())

    def read(self) -> dict[str, float]:
        own = {name: (float(total), count) for name, (total, count) in self._sums.items() if count}
        self._sums = {}
        sums: dict[str, list[tuple[float, int]]] = {}
        for each in all_gather_object(own):
            for name, pair in each.items():
                sums.setdefault(name, []).append(pair)
        return {name: sum(x for x, _ in of) / sum(n for _, n in of) for name, of in sums.items()}

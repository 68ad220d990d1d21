"""LOMO (Lv et al., 2023) and AdaLomo (Lv et al., 2024): updates that need one gradient at a time.

`apply` updates one parameter, so it can run inside the backward pass. The parameter may be sharded,
and the statistics are small enough for every rank to hold. Unlike in the papers, weight decay is
decoupled, and a parameter with only one axis longer than 1 is treated as a vector.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.optim import Optimizer

from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.distributed.sharding import is_sharded, matching_shards


class Lomo(Optimizer):
    """LOMO: plain SGD that updates one parameter at a time, so gradients need not be stored."""

    def __init__(self, params: Iterable[Any], lr: float, **defaults: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": 0.0, **defaults})

    def apply(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Updates one parameter in place, with the settings of its parameter `group`.

        `gradient` must be unsharded and in fp32, and may be overwritten.
        """
        part, step = matching_shards(parameter, self._direction(parameter, gradient, group))
        if group["weight_decay"]:
            step.add_(part, alpha=group["weight_decay"])
        part.add_(step, alpha=-group["lr"])

    def _direction(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        return gradient

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the optimizer's statistics, keeping their dtype.

        torch's own method would round them to the parameters' dtype.
        """
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for index, state in state_dict["state"].items():
            device = parameters[index].device
            moved = {
                key: value.to(device) if torch.is_tensor(value) else value
                for key, value in state.items()
            }
            self.state[parameters[index]] = moved


class AdaLomo(Lomo):
    """AdaLomo: LOMO with an adaptive step size, as in Adafactor.

    It divides the gradient by the root of a factored second moment, and scales each update by the
    parameter's RMS.
    """

    def __init__(
        self, params: Iterable[Any], lr: float, decay: float = 0.8, least_size: float = 1e-3
    ) -> None:
        super().__init__(params, lr, decay=decay, least_size=least_size)

    def _direction(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> Tensor:
        state = self.state[parameter]
        state["step"] = state.get("step", 0) + 1

        def averaged(name: str, squares: Tensor) -> Tensor:
            mean: Tensor = state.setdefault(name, torch.zeros_like(squares))
            return mean.lerp_(squares + 1e-30, state["step"] ** -group["decay"])

        update = gradient.squeeze()
        if update.ndim < 2:
            update *= averaged("squares", update.square()).rsqrt()
        else:
            rows, columns = (
                averaged(
                    name, vector_norm(update, dim=axis, keepdim=True) ** 2 / update.shape[axis]
                )
                for name, axis in (("rows", -1), ("columns", -2))
            )
            update.mul_(rows.rsqrt() * rows.mean(-2, keepdim=True).sqrt()).mul_(columns.rsqrt())

        root = math.sqrt(gradient.numel())
        squares = (
            vector_norm(matching_shards(parameter, gradient)[0], dtype=torch.float32).to(update)
            ** 2
        )
        size = (all_reduce_sum(squares) if is_sharded(parameter) else squares).sqrt() / root
        update *= size.clamp(min=group["least_size"]) / (vector_norm(update) / root).clamp(min=1)
        return gradient

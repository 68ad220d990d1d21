"""Tokens a second, and model FLOPs utilization against the device's measured matmul rate."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.training.setup.trainer import TrainerSetup


class ThroughputMeter:
    """Counts what the language models compute within steps. Recomputation is not counted."""

    def __init__(self) -> None:
        self.trained_tokens, self.flops, self.seconds = 0, 0, 0.0
        self._in_step = False
        self._block_flops = self._head_flops = 0  # of one token's forward pass

    def watch(self, trained: Backbone, models: Iterable[Backbone]) -> None:
        """Before any weights are sharded. `trained` is the one whose tokens count."""
        trained.emb.register_forward_pre_hook(self._count_tokens)
        self._block_flops, self._head_flops = (
            _row_flops(x)[0] for x in (trained.blocks, trained.head)
        )
        for model in models:
            # Each token that is embedded goes through all the blocks.
            for entry, layers in ((model.emb, model.blocks), (model.head, model.head)):
                entry.register_forward_pre_hook(partial(self._count_flops, *_row_flops(layers)))

    def count_generation(self, prefilled: int, decoded: int) -> None:
        """Tokens that no hook sees, as a copy of the trained model computed them."""
        if self._in_step:
            self.flops += (prefilled + decoded) * self._block_flops + decoded * self._head_flops

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Around a step, which ends by waiting for the gradient's norm."""
        start, self._in_step = time.perf_counter(), True
        yield
        self._in_step = False
        self.seconds += time.perf_counter() - start

    def compute_and_reset(self, setup: TrainerSetup) -> Metrics:
        """Over all ranks, which must call it together. Empty if there was no step."""
        if not self.seconds:
            return {}
        device, tf32 = setup.trainer.strategy.root_device, torch.backends.cuda.matmul.allow_tf32
        possible = self.seconds * matmul_rate(device, setup.compute_dtype, tf32)
        by_rank = all_gather_object((self.trained_tokens / self.seconds, self.flops / possible))
        speeds, fractions = zip(*by_rank, strict=True)
        self.trained_tokens, self.flops, self.seconds = 0, 0, 0.0
        return {
            "time/tokens_per_second": sum(speeds),
            "time/utilization": sum(fractions) / len(fractions),
        }

    def _count_tokens(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if self._in_step and torch.is_grad_enabled():
            self.trained_tokens += inputs[0].numel()

    def _count_flops(self, forward: int, backward: int, _: Any, inputs: tuple[Tensor, ...]) -> None:
        if self._in_step:
            per_row = forward + backward if torch.is_grad_enabled() else forward
            self.flops += len(inputs[0]) * per_row


def _row_flops(layers: nn.Module) -> tuple[int, int]:
    """Of the forward and the backward pass. A frozen weight needs no gradient of its own."""
    total = sum(weight.numel() for weight in layers.parameters())
    trainable = sum(weight.numel() for weight in layers.parameters() if weight.requires_grad)
    return 2 * total, 2 * (total + trainable)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    """The FLOP/s of the best square product, up to one that takes 10 ms. `tf32` keys the cache."""
    rate = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        # Zeros would draw less power, and so run faster. Random numbers would move the seed.
        matrix = torch.arange(size, device=device).sin()
        matrix = (matrix[:, None] * 1000 * matrix).sin_().to(dtype)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            with torch.autocast(device.type, enabled=False):
                (matrix @ matrix.T)[0, 0].item()  # which waits
            seconds.append(time.perf_counter() - start)
        rate = max(rate, 2 * size**3 / min(seconds))
        if min(seconds) > 0.01:
            break
    return rate

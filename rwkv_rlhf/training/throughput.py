"""Measures tokens per second, and model FLOPs utilization against the measured matmul rate."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.chunks import is_extra_pass
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.training.setup.trainer import TrainerSetup


class ThroughputMeter:
    """Counts the tokens, FLOPs and seconds of training steps.

    Recomputation, of activations or of chunks, is not counted.
    """

    def __init__(self) -> None:
        self.trained_tokens, self.flops, self.seconds = 0, 0, 0.0
        self._in_step = False
        self._block_flops = self._head_flops = 0  # of one token's forward pass

    def watch(self, trained: Backbone, models: Iterable[Backbone]) -> None:
        """Registers hooks that count the FLOPs of `models` and the tokens of `trained`.

        Call it before any weights are sharded.
        """
        trained.emb.register_forward_pre_hook(self._count_tokens)
        self._block_flops, self._head_flops = (
            _row_flops(x)[0] for x in (trained.blocks, trained.head)
        )
        for model in models:
            # Each token that is embedded goes through all the blocks.
            for entry, layers in ((model.emb, model.blocks), (model.head, model.head)):
                entry.register_forward_pre_hook(partial(self._count_flops, *_row_flops(layers)))

    def count_generation(self, prefilled: int, decoded: int) -> None:
        """Adds the FLOPs of tokens that a copy of the model prefilled and decoded.

        The copy has no hooks, so they would otherwise go uncounted.
        """
        if self._in_step:
            self.flops += (prefilled + decoded) * self._block_flops + decoded * self._head_flops

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Times one training step, and counts tokens and FLOPs while it runs.

        No synchronisation is needed, because a step ends by reading the gradient's norm.
        """
        start, self._in_step = time.perf_counter(), True
        yield
        self._in_step = False
        self.seconds += time.perf_counter() - start

    def compute_and_reset(self, setup: TrainerSetup) -> Metrics:
        """Returns tokens per second and FLOPs utilization over all ranks, and resets the counts.

        All ranks must call it together. The result is empty if no step has run since the last call.
        """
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
        if self._in_step and not is_extra_pass.get():
            per_row = forward + backward if torch.is_grad_enabled() else forward
            self.flops += len(inputs[0]) * per_row


def _row_flops(layers: nn.Module) -> tuple[int, int]:
    """Returns the layers' FLOPs per token, for the forward pass and for the backward pass.

    Frozen weights cost less in the backward pass, as they need no gradient.
    """
    total = sum(weight.numel() for weight in layers.parameters())
    trainable = sum(weight.numel() for weight in layers.parameters() if weight.requires_grad)
    return 2 * total, 2 * (total + trainable)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype, tf32: bool) -> float:
    """Measures the device's peak FLOP/s, on ever larger square products until one takes 10 ms.

    `tf32` only serves as part of the cache key.
    """
    rate = 0.0
    for size in (128, 256, 512, 1024, 2048, 4096, 8192):
        # Zeros would draw less power, and so run faster. Random ones would advance the RNG.
        matrix = torch.arange(size, device=device).sin()
        matrix = (matrix[:, None] * 1000 * matrix).sin_().to(dtype)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            with torch.autocast(device.type, enabled=False):
                (matrix @ matrix.T)[0, 0].item()  # `item` waits for the device
            seconds.append(time.perf_counter() - start)
        rate = max(rate, 2 * size**3 / min(seconds))
        if min(seconds) > 0.01:
            break
    return rate

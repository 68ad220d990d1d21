"""Counts, on a CPU, the kernel launches and host synchronizations of decoding on a GPU."""

import math
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch._inductor import ir, scheduler

from benchmarks.common import peak_megabytes, report
from benchmarks.traffic import EagerKernels, on_fake_tensors, scheduled
from rwkv_rlhf import RWKV
from rwkv_rlhf.generation import Engine, Request
from rwkv_rlhf.generation.decoding.cuda_graphs import graph_sizes
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.rwkv.layers import LayerState
from rwkv_rlhf.options.generation import EngineOptions, SamplingOptions
from rwkv_rlhf.packing import pack_slots
from tests.generation.helpers import without_the_end_token
from tests.helpers import tiny_rwkv
from tests.simulated_device import DEVICE, SimulatedDevice

WIDTH, SLOTS, REPLIES = 2048, 32, 256


class AllEagerKernels(EagerKernels):
    left_out = ("_unsafe_view",)


def _launches_something(kernel: Any) -> bool:
    is_bookkeeping = isinstance(kernel.node, ir.MultiOutput)
    return not is_bookkeeping and not isinstance(kernel, scheduler.NopKernelSchedulerNode)


def launches(compiled: bool, autocast: bool) -> int:
    """Counts the kernel launches of one decoding step in RWKV-7's second layer.

    The count includes the matrix products and the WKV step.
    """
    with torch.device("meta"):
        model = RWKV(Architecture.new(256, 7, 2, WIDTH))
    for name, weight in model.named_parameters():
        if not autocast or name in model.autocast_weight_names():
            weight.data = weight.data.bfloat16()
    block, kernels = model.blocks[1], list[Any]()
    batch = pack_slots(torch.zeros(SLOTS, dtype=torch.int64), torch.ones(SLOTS, dtype=torch.bool))
    with on_fake_tensors(block), torch.no_grad(), torch.autocast("cpu", enabled=autocast):
        x = torch.empty(SLOTS, WIDTH, dtype=torch.float32 if autocast else torch.bfloat16)
        v_first, *shifts = (torch.empty(SLOTS, WIDTH, dtype=torch.bfloat16) for _ in range(3))
        state = LayerState(shifts[0], torch.empty(SLOTS, WIDTH // 64, 64, 64), shifts[1])
        if compiled:
            scheduled(block.forward, kernels.extend)(x, v_first, batch, state, False)
            return sum(map(_launches_something, kernels))
        with AllEagerKernels(kernels):
            block(x, v_first, batch, state, False)
    return len(kernels)


def uneven_replies() -> list[tuple[str, str]]:
    """Measures slot use and host synchronizations when replies differ widely in length.

    The lengths are log-normal with a median of 128 tokens, clipped to [1, 2048].
    """
    lengths = np.random.default_rng(0).lognormal(math.log(128), 1, REPLIES).clip(1, 2048)
    requests = [Request([0], [[i]], max_new_tokens=int(n)) for i, n in enumerate(lengths)]
    model, steps = without_the_end_token(tiny_rwkv(layers=1)), []
    with SimulatedDevice() as device:
        engine = Engine(materialize(model, DEVICE), EngineOptions(slots=SLOTS))
        model.head.register_forward_hook(lambda *call: steps.append(len(call[2])))
        device.synchronizations.clear()
        with mock.patch.object(torch.cpu.Event, "synchronize") as wait:
            engine.generate(requests, SamplingOptions(stop=["a stop that never comes"]))
    useful = sum(len(request.replies[0].token_ids) for request in requests)
    in_graphs = sum(min(size for size in graph_sizes(SLOTS) if size >= rows) for rows in steps)
    waits = len(device.synchronizations) + wait.call_count
    return [
        ("Shortest, median and longest reply", str(np.percentile(lengths, [0, 50, 100]) // 1)),
        ("Decoding steps for each host synchronization", f"{len(steps) / waits:.2f}"),
        ("Useful share of computed slots, with graphs", f"{useful / in_graphs:.1%}"),
        ("Useful share of computed slots, eager", f"{useful / sum(steps):.1%}"),
    ]


def long_replies(tokens: int) -> Any:
    engine = Engine(without_the_end_token(tiny_rwkv(width=512, head_size=64)), max_replies=SLOTS)
    options = SamplingOptions(max_new_tokens=tokens)
    return lambda: engine.generate([Request([0], [[i] for i in range(SLOTS)])], options)


def main() -> None:
    rows = [
        (f"Launches a layer, {precision}, {mode}", launches(mode == "compiled", autocast))
        for precision, autocast in {"in training (bf16-mixed)": True, "bf16": False}.items()
        for mode in ("eager", "compiled")
    ]
    memory = [
        (
            f"Peak MiB for {SLOTS} replies of {tokens:,}",
            f"{peak_megabytes(long_replies, tokens):.1f}",
        )
        for tokens in (100, 1000)
    ]
    report("Decoding", ("", ""), [*rows, *uneven_replies(), *memory])


if __name__ == "__main__":
    main()

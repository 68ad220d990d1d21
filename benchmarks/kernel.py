"""Times WKV-7's forward and backward pass on each of our backends, and on fla if installed."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from benchmarks.common import interleaved, report
from rwkv_rlhf.kernels import wkv7
from rwkv_rlhf.kernels.check import random_inputs
from rwkv_rlhf.kernels.registry import BACKENDS
from rwkv_rlhf.packing import pack_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, size in {"batch": 8, "length": 4096, "width": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options = parser.parse_args()
    device, shape = torch.device(options.device), (options.batch, options.length)
    *inputs, state = random_inputs(7, shape[0] * shape[1], shape[0], options.width // 64, 64)
    inputs = [tensor.to(device, torch.bfloat16).requires_grad_() for tensor in inputs]
    state, segments = state.to(device), pack_rows(torch.zeros(shape, device=device)).segments

    def both_ways(forward: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        y = forward()[0]
        torch.autograd.grad(y, inputs, torch.ones_like(y))
        return y.detach().flatten().float()

    names = [name for name, backend in BACKENDS.items() if backend.supports(7, 64, device)]
    forwards = {name: partial(wkv7, *inputs, state, segments, name) for name in names}
    with suppress(ImportError):
        from fla.ops.rwkv7 import chunk_rwkv7

        rows = [tensor.unflatten(0, shape) for tensor in inputs]
        forwards["fla"] = partial(chunk_rwkv7, *rows, scale=1.0, initial_state=state)
    contenders = {name: partial(both_ways, forward) for name, forward in forwards.items()}
    outputs = {name: contender() for name, contender in contenders.items()}
    seconds, ours = interleaved(contenders, 9), outputs[names[0]]
    table = [
        (
            name,
            1000 * taken,
            taken / seconds[names[0]],
            float((outputs[name] - ours).norm() / ours.norm()),
        )
        for name, taken in seconds.items()
    ]
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    title = f"WKV-7 in bf16 on {where}: {shape[0]} by {shape[1]} tokens, width {options.width}"
    report(title, ("", "Milliseconds", "Times the first", "Difference from it"), table)


if __name__ == "__main__":
    main()

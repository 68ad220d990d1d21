"""Times WKV-7's forward and backward pass against that of fla, on a GPU with `fla-core` installed.

`rwkv-rlhf doctor --benchmark` compares our own backends with each other.
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from fla.ops.rwkv7 import chunk_rwkv7
from torch import Tensor

from benchmarks.common import interleaved, report
from rwkv_rlhf.kernels import wkv7
from rwkv_rlhf.kernels.timing import kernel_inputs
from rwkv_rlhf.packing import pack_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    for name, size in {"batch": 8, "length": 4096, "width": 4096}.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    options = parser.parse_args()
    device, shape = torch.device(options.device), (options.batch, options.length)
    inputs, state = kernel_inputs(*shape, options.width, torch.bfloat16, device)
    segments = pack_rows(torch.zeros(shape, device=device)).segments
    rows = [tensor.unflatten(0, shape) for tensor in inputs]

    def both_ways(forward: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
        y = forward()[0]
        torch.autograd.grad(y, inputs, torch.ones_like(y))
        return y.detach().flatten()

    contenders = {
        "ours": partial(both_ways, partial(wkv7, *inputs, state, segments)),
        "fla": partial(both_ways, partial(chunk_rwkv7, *rows, scale=1.0, initial_state=state)),
    }
    ours, theirs = (contender().float() for contender in contenders.values())
    table = [(name, 1000 * taken) for name, taken in interleaved(contenders, 9).items()]
    title = f"WKV-7 in bf16 on {device}: {shape[0]} by {shape[1]} tokens, width {options.width}"
    difference = (theirs - ours).norm() / ours.norm()
    report(f"{title}. The outputs differ by {difference:.1e}", ("", "Milliseconds"), table)


if __name__ == "__main__":
    main()

"""Compiles what the Triton backend launches, for a GPU that need not be there, and prints JSON.

It is a script, since a process that interprets Triton cannot also compile it. Its arguments are the
compute capability, the dtype and, optionally, the head size.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rwkv_rlhf.kernels.backend import Call
from rwkv_rlhf.kernels.check import random_inputs
from rwkv_rlhf.kernels.triton import Triton
from rwkv_rlhf.packing import pack_segments, span


def describe(kernel, programs):
    """A warp executes each instruction of the loop once a chunk, and none outside it multiplies."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        tool = Path(triton.__file__).with_name("backends") / "nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    ptx, warps = kernel.asm["ptx"], programs * kernel.metadata.num_warps
    loop = re.search(r"^( +)[^\n]*scf\.for .*?^\1\}", kernel.asm["ttgir"], re.DOTALL | re.MULTILINE)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_core_instructions": warps * len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx)),
        "asynchronous_copies": len(re.findall(r"cp\.async\.c[ag]", ptx)),
        "blocking_loads_in_loop": loop[0].count("tt.load") if loop else 0,
    }


class Compiling(Triton):
    """Goes through Triton's own launcher, which stops after compiling."""

    def _launch(self, name, grid, *arguments, **settings):
        kernel = getattr(self.kernels, name).warmup(*arguments, grid=grid, **settings)
        programs = 1  # that work on one head and chunk
        if name == "forward":
            name += " again" if settings["FOR_BACKWARD"] else ""
            name, programs = f"{name}, {'small' if self.precomputes else 'large'}", grid[1]
        built[name] = describe(kernel, programs)


if __name__ == "__main__":
    capability, dtype, size = (*sys.argv[1:], 64)[:3]
    target = GPUTarget("cuda", int(capability), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    batch, built = pack_segments([span([0] * 16, 0)] * 2, [-1, 0]), {}
    *inputs, state = random_inputs(7, 32, 1, 2, int(size))
    call = Call(7, [x.to(getattr(torch, dtype)) for x in inputs], state, batch.segments)
    for backend in Compiling().variants():
        y, final = backend.forward(call)
        backend.backward(call, final, y, final)
        backend.step(call)
    print(json.dumps(built))

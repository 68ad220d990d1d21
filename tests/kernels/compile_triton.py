"""Compiles the Triton kernels for a GPU that need not be there, and prints what came out as JSON.

It is a script, since a process that interprets Triton cannot also compile it.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

TOKEN_VECTORS = {*"RKVABY", *(f"D_{name}" for name in "RKVABY")}


def compiled(kernel, capability, scalar, warps, constants):
    """With the types and the alignment that a launch gives it."""
    types = {"table": "*i64", "first_segment": "i32", "end": "i32", "heads": "i32"}
    types |= dict.fromkeys(TOKEN_VECTORS, f"*{scalar}") | dict.fromkeys(constants, "constexpr")
    signature = {name: types.get(name, "*fp32") for name in kernel.arg_names}
    aligned = {
        (n,): [["tt.divisibility", 16]] for n, kind in enumerate(signature.values()) if "*" in kind
    }
    source = ASTSource(kernel, signature, constants, aligned)
    built = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        tool = Path(triton.__file__).with_name("backends") / "nvidia/bin/cuobjdump"
        usage = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": built.metadata.shared,
        "tensor_core_instructions": len(re.findall(r"\b(?:wg)?mma\.", built.asm["ptx"])),
    }


if __name__ == "__main__":
    path, capability, scalar, precision, warps = sys.argv[1:]
    spec = spec_from_file_location("kernels", path)
    spec.loader.exec_module(kernels := module_from_spec(spec))
    shared = {"SIZE": 64, "PRECISION": precision}
    builds = {
        "forward": (kernels.forward, shared | {"FOR_BACKWARD": False}),
        "forward again": (kernels.forward, shared | {"FOR_BACKWARD": True}),
        "backward": (kernels.backward, shared),
        "add_to_parents": (kernels.add_to_parents, {"SIZE": 64}),
        "step": (kernels.step, {"SIZE": 64}),
    }
    settings = (int(capability), scalar, int(warps))
    print(
        json.dumps(
            {
                name: compiled(kernel, *settings, constants)
                for name, (kernel, constants) in builds.items()
            }
        )
    )

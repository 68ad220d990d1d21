"""`rwkv-rlhf doctor`"""

import json
import platform
import sys
import warnings
from contextlib import suppress
from importlib import metadata

import torch

from rwkv_rlhf import console
from rwkv_rlhf.kernels import build, choose_backend
from rwkv_rlhf.kernels.check import check
from rwkv_rlhf.options.tools import DoctorOptions

_PACKAGES = ("rwkv_rlhf", "torch", "pytorch-lightning", "deepspeed", "transformers", "peft")
_VERSIONS, _HEAD_SIZE = (4, 6, 7), 64


def doctor(options: DoctorOptions) -> None:
    """Exits with 1 if a backend in use computes wrong numbers."""
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, {size}, sm_{gpu.major}{gpu.minor}"
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        kernels = {
            name: outcome for device in devices for name, outcome in _kernels(device).items()
        }
    report = {
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for package in _PACKAGES},
        },
        "devices": devices,
        "compilers": {
            "c++": _compiler(build.cpu_compiler()),
            "nvcc": _compiler(build.cuda_compiler(8, 0)),
        },
        "kernels": kernels,
        "warnings": {str(number): str(warning.message) for number, warning in enumerate(warned, 1)},
    }
    if options.json:
        print(json.dumps(report))
    else:
        for section in filter(report.get, report):
            console.out.print(console.table((section.capitalize(), ""), report[section].items()))
    if any("FAILS" in outcome for outcome in kernels.values()):
        sys.exit(1)


def _version(package: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return torch.__version__ if package == "torch" else metadata.version(package)
    return "not installed"


def _compiler(compiler: build.Compiler) -> str:
    try:
        return build.version(compiler)
    except build.BuildError as error:
        return str(error)


def _kernels(name: str) -> dict[str, str]:
    device, results = torch.device(name), {}
    dtypes = [torch.float32, torch.bfloat16, torch.float16][: 3 if device.type == "cuda" else 1]
    for version in _VERSIONS:
        for dtype in dtypes:
            backend = choose_backend(version, _HEAD_SIZE, dtype, device)
            try:
                error = check(backend, version, _HEAD_SIZE, dtype, device)
                verdict = f"within {error:.0e} of the reference"
            except build.BuildError as failure:
                verdict = f"FAILS: {failure}"
            label = f"WKV-{version}, {str(dtype).removeprefix('torch.')}, {name}"
            results[label] = f"{backend.description}, {verdict}"
    return results

"""The `rwkv-rlhf doctor` command, which checks the installation and the WKV kernels."""

import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata

import torch

from rwkv_rlhf import console
from rwkv_rlhf.kernels import build, choose_backend
from rwkv_rlhf.kernels.check import check
from rwkv_rlhf.kernels.registry import BACKENDS, find_problem
from rwkv_rlhf.kernels.timing import kernel_pass, median_seconds
from rwkv_rlhf.options.commands import DoctorOptions
from rwkv_rlhf.support.json_files import to_json

_PACKAGES = (
    "rwkv_rlhf",
    "torch",
    "pytorch-lightning",
    "triton",
    "deepspeed",
    "transformers",
    "peft",
)
_VERSIONS, _HEAD_SIZE = (4, 6, 7), 64

_Sections = dict[str, dict[str, str]]


def doctor(options: DoctorOptions) -> None:
    """Prints versions, devices and compilers, and checks and times the WKV kernels.

    Exits with status 1 if a backend that would be used disagrees with the reference. With
    `options.benchmark`, it does so if any backend disagrees, or if a workload fails.
    """
    machine = {
        "versions": {
            "python": platform.python_version(),
            **{package: _version(package) for package in _PACKAGES},
        },
        "devices": _devices(),
        "compilers": {
            "c++": _compiler(build.cpu_compiler()),
            "nvcc": _compiler(build.cuda_compiler(8, 0)),
        },
    }
    report = _report_benchmark if options.benchmark else _report_kernels
    if not report(machine, options.json):
        sys.exit(1)


def _report_kernels(machine: _Sections, as_json: bool) -> bool:
    """Prints the report on every device's kernels, and returns whether they are correct."""
    devices = machine["devices"]
    with _recorded_warnings() as warned:
        kernels = {
            name: outcome for device in devices for name, outcome in _kernels(device).items()
        }
    timings = {name: taken for device in devices for name, taken in _timings(device).items()}
    report = machine | {"kernels": kernels, "timings": timings, "warnings": warned}
    if as_json:
        print(to_json(report))
    else:
        for section in filter(report.get, report):
            console.out.print(console.table((section.capitalize(), ""), report[section].items()))
    return not any("FAILS" in outcome for outcome in kernels.values())


def _report_benchmark(machine: _Sections, as_json: bool) -> bool:
    """Prints the benchmark of the default device, and returns whether nothing failed."""
    # These import Lightning, which the plain report must not need: it may be what is broken.
    from rwkv_rlhf.diagnostics.benchmark import run_benchmark
    from rwkv_rlhf.diagnostics.markdown import format_report
    from rwkv_rlhf.models.device import best_device

    with _recorded_warnings() as warned:
        benchmark = run_benchmark(best_device("auto"))
    if as_json:
        print(to_json({**machine, "benchmark": asdict(benchmark), "warnings": warned}))
    else:
        about = {name: value for section in machine.values() for name, value in section.items()}
        print(format_report(benchmark, about, list(warned.values())))
    return not benchmark.has_failed


@contextmanager
def _recorded_warnings() -> Iterator[dict[str, str]]:
    """Yields a dict that, once the context ends, holds its distinct warnings by their number."""
    numbered: dict[str, str] = {}
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        yield numbered
    distinct = dict.fromkeys(str(warning.message) for warning in warned)
    numbered.update((str(number), message) for number, message in enumerate(distinct, 1))


def _devices() -> dict[str, str]:
    devices = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        size = f"{gpu.total_memory / 2**30:.0f} GiB"
        devices[f"cuda:{index}"] = f"{gpu.name}, {size}, sm_{gpu.major}{gpu.minor}"
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    return devices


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


def _timings(name: str) -> dict[str, str]:
    """Times a forward and backward pass of each WKV-7 backend on the device `name`."""
    device, results = torch.device(name), {}
    dtype, shape = (
        (torch.bfloat16, (8, 1024, 2048))
        if device.type == "cuda"
        else (torch.float32, (2, 128, 256))
    )
    for backend_name, backend in BACKENDS.items():
        if backend.supports(7, _HEAD_SIZE, device):
            label = f"{backend_name} on {name}, {shape[0]} x {shape[1]} tokens of width {shape[2]}"
            if problem := find_problem(backend, 7, _HEAD_SIZE, dtype, device):
                results[label] = problem
            else:
                seconds = median_seconds(kernel_pass(backend_name, *shape, dtype, device), device)
                results[label] = f"{1000 * seconds:.3g} ms"
    return results

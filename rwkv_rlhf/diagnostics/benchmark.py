"""Checks each WKV backend on a device, and times the workloads beside their bounds."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from rwkv_rlhf import console
from rwkv_rlhf.diagnostics import workloads
from rwkv_rlhf.diagnostics.bounds import Rates, measure_rates
from rwkv_rlhf.errors import first_line
from rwkv_rlhf.kernels import registry
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.kernels.check import MismatchError, check
from rwkv_rlhf.kernels.timing import HEAD_SIZE, Work, Workload, kernel_pass, median_seconds
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.device import total_gpu_bytes
from rwkv_rlhf.training.setup.device_defaults import allow_tf32

# No measurement starts after this, which leaves the last one a minute to compile and run.
_LAST_START_SECONDS = 220
_VOCAB_SIZE = 65536
_AGREES, _FAILS = "within", "FAILS"


class Sizes(NamedTuple):
    """The sizes of the workloads. A batch is given as its rows and the tokens in each."""

    layers: int
    width: int
    training_batch: tuple[int, int]
    kernel_batch: tuple[int, int] = (8, 4096)
    kernel_width: int = 4096
    decoding_rows: tuple[int, ...] = (1, 32, 256)
    decoding_length: int = 128
    copied_bytes: int = 2**30


CPU_SIZES = Sizes(4, 256, (2, 128), (4, 512), 512, (1, 32), 32, 2**29)
# By the least GiB of a GPU: the shapes of the released 1.5B, 0.4B and 0.1B models.
GPU_SIZES = {
    78: Sizes(24, 2048, (8, 1024)),
    21: Sizes(24, 1024, (4, 1024)),
    0: Sizes(12, 768, (4, 1024)),
}


@dataclass(frozen=True)
class Measurement:
    """The median time of one workload and its lower bound, or the reason why there is none."""

    name: str
    batch: tuple[int, int]  # rows, and tokens in each
    seconds: float | None = None
    tokens: int | None = None
    bound_seconds: float | None = None
    bound_by: str | None = None  # matmul or bandwidth
    problem: str | None = None


@dataclass(frozen=True)
class Benchmark:
    """The results of `run_benchmark`."""

    device: str
    dtype: str
    model: str
    flops_per_second: float
    bytes_per_second: float
    checks: dict[str, str]  # the verdict on each backend and WKV version
    measurements: list[Measurement]

    @property
    def has_failed(self) -> bool:
        """Whether anything is wrong or crashed. A lack of time, memory or a compiler is neither."""
        problems = [each.problem or "" for each in self.measurements]
        return any(text.startswith(_FAILS) for text in (*self.checks.values(), *problems))


class _Planned(NamedTuple):
    name: str
    batch: tuple[int, int]
    prepare: Callable[[int, int], Workload]  # from a batch's rows and length


def choose_sizes(gpu_bytes: int | None) -> Sizes:
    """Returns the sizes for a GPU with that much memory, or for a CPU."""
    if gpu_bytes is None:
        return CPU_SIZES
    return next(sizes for least, sizes in GPU_SIZES.items() if gpu_bytes >= least * 2**30)


def run_benchmark(device: torch.device) -> Benchmark:
    """Checks and times RWKV-7 on a device, in training's default precision there."""
    last_start = time.monotonic() + _LAST_START_SECONDS
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    sizes = choose_sizes(total_gpu_bytes(device))
    shape = Architecture.new(_VOCAB_SIZE, 7, sizes.layers, sizes.width)
    console.info("Checking the kernels.")
    with allow_tf32(False):  # the tolerance of the PyTorch fallback does not allow for TF32
        checks = dict(_check_backends(dtype, device))
    backends = [x for x in registry.BACKENDS if checks.get(_label(x, 7), "").startswith(_AGREES)]
    with allow_tf32(has_bf16):
        rates, measurements = measure_rates(device, dtype, sizes.copied_bytes), []
        for planned in _plan(backends, shape, sizes, dtype, device):
            if time.monotonic() < last_start:
                measurements.append(_measure(planned, rates, device))
            else:
                problem = "out of time; a second run reuses what was compiled"
                measurements.append(Measurement(planned.name, planned.batch, problem=problem))
    precision = str(dtype).removeprefix("torch.")
    return Benchmark(str(device), precision, str(shape), *rates, checks, measurements)


def _label(backend: str, version: int) -> str:
    return f"WKV-{version}, {backend}"


def _check_backends(dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, str]]:
    for version in (4, 6, 7):
        for name, backend in registry.BACKENDS.items():
            if not backend.supports(version, HEAD_SIZE, device):
                continue
            try:
                error = check(backend, version, HEAD_SIZE, dtype, device)
                verdict = f"{_AGREES} {error:.0e} of the reference"
            except MismatchError as failure:
                verdict = f"{_FAILS}: {failure}"
            except BuildError as failure:
                verdict = f"could not be built: {failure}"
            yield _label(name, version), verdict


def _plan(
    backends: list[str], shape: Architecture, sizes: Sizes, dtype: torch.dtype, device: torch.device
) -> Iterator[_Planned]:
    """Yields the measurements. The device's defaults come first, in case time runs out."""

    def kernel(backend: str, rows: int, length: int) -> Workload:
        return kernel_pass(backend, rows, length, sizes.kernel_width, dtype, device)

    def training(compiled: bool, rows: int, length: int) -> Workload:
        model = workloads.random_model(shape, torch.float32, device)
        return workloads.training_step(model, rows, length, dtype, compiled)

    def decoding(graphs: bool, rows: int, length: int) -> Workload:
        model = workloads.random_model(shape, dtype, device)
        return workloads.decoding(model, rows, length, graphs)

    for backend in backends:
        name = f"WKV-7 at width {sizes.kernel_width}, {backend}"
        yield _Planned(name, sizes.kernel_batch, partial(kernel, backend))
    for compiled in (True, False) if device.type == "cuda" else (False,):
        name = "Training step, compiled" if compiled else "Training step, eager"
        yield _Planned(name, sizes.training_batch, partial(training, compiled))
        for rows in sizes.decoding_rows:
            name = "Decoding, CUDA graphs" if compiled else "Decoding, eager"
            yield _Planned(name, (rows, sizes.decoding_length), partial(decoding, compiled))


def _measure(planned: _Planned, rates: Rates, device: torch.device) -> Measurement:
    """Times one workload. While it runs out of memory, its rows are halved."""
    name, (rows, length), prepare = planned
    while True:
        console.info(f"Timing: {name}, {rows} x {length} tokens.")
        gc.collect()  # a model with hooks or compiled blocks is held by reference cycles
        torch.cuda.empty_cache()
        try:
            seconds, work = _time(prepare(rows, length), device)
        except torch.OutOfMemoryError:
            if rows == 1:
                return Measurement(name, (rows, length), problem="out of memory")
            rows //= 2
        except Exception as error:  # the other measurements are still worth reporting
            problem = f"{_FAILS}: {type(error).__name__}: {first_line(error)}"
            return Measurement(name, (rows, length), problem=problem)
        else:
            return Measurement(name, (rows, length), seconds, work.tokens, *rates.bound(work))


def _time(run: Workload, device: torch.device) -> tuple[float, Work]:
    done: list[Work] = []
    return median_seconds(lambda: done.append(run()), device), done[-1]

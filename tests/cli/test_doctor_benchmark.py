"""What `doctor --benchmark` reports must be true. No test here depends on real timings."""

import itertools
import json
import socket
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from rwkv_rlhf.cli import main
from rwkv_rlhf.diagnostics import benchmark, bounds, workloads
from rwkv_rlhf.diagnostics.benchmark import Benchmark, Measurement, Sizes
from rwkv_rlhf.diagnostics.markdown import format_report
from rwkv_rlhf.generation import Engine
from rwkv_rlhf.kernels import registry, timing
from rwkv_rlhf.kernels.build import BuildError
from rwkv_rlhf.kernels.cpu import Cpu
from rwkv_rlhf.kernels.timing import Work
from rwkv_rlhf.models import Architecture
from rwkv_rlhf.models.compilation import BlockCompiler

CPU = torch.device("cpu")
TINY = Sizes(2, 64, (2, 8), (4, 16), 128, (1, 3), 4, copied_bytes=4000)


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command on tiny sizes, with a clock by which every run takes a second."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(benchmark, "CPU_SIZES", TINY)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(bounds, "matmul_rate", lambda *_: 1e6)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network."))

    def run(status=0):
        try:
            main(["doctor", "--benchmark", "--json"])
        except SystemExit as exit:
            assert exit.code == status
        else:
            assert status == 0
        return json.loads(capsys.readouterr().out)

    return run


def by_name(report):
    return {(x["name"], *x["batch"]): x for x in report["benchmark"]["measurements"]}


def small_model(vocab_size=65536):
    return workloads.random_model(Architecture.new(vocab_size, 7, 2, 128), torch.float32, CPU)


def test_it_checks_each_backend_and_times_each_workload_beside_its_bound(doctor):
    report = doctor()
    result, rows = report["benchmark"], by_name(report)
    assert report["versions"]["torch"] == torch.__version__
    assert list(result["checks"]) == [
        f"WKV-{n}, {x}" for n in (4, 6, 7) for x in ("cpu", "chunked")
    ]
    assert all(0 < float(verdict.split()[1]) <= 1e-4 for verdict in result["checks"].values())
    assert result["bytes_per_second"] == 8000  # a copy reads and writes
    assert {key: (row["seconds"], row["tokens"]) for key, row in rows.items()} == {
        ("WKV-7 at width 128, cpu", 4, 16): (1, 64),
        ("WKV-7 at width 128, chunked", 4, 16): (1, 64),
        ("Training step, eager", 2, 8): (1, 16),
        ("Decoding, eager", 1, 4): (1, 4),
        ("Decoding, eager", 3, 4): (1, 12),
    }
    # Seven vectors forwards and thirteen backwards, of 64 x 128 floats.
    kernel = rows["WKV-7 at width 128, cpu", 4, 16]
    assert (kernel["bound_seconds"], kernel["bound_by"]) == (20 * 64 * 128 * 4 / 8000, "bandwidth")
    assert rows["Training step, eager", 2, 8]["bound_by"] == "matmul"


def test_the_kernels_work_is_that_of_its_recurrence():
    work = timing.kernel_pass("chunked", 2, 5, 128, torch.bfloat16, CPU)()
    # For each token and head: a S, b'u, k'v and r S. Of the 20 vectors, w's three are in fp32.
    assert work == Work(10, 10 * 2 * 3 * (4 * 2 * 64 * 64), 10 * 128 * (17 * 2 + 3 * 4))


def test_a_training_steps_flops_are_those_that_torch_counts():
    model = small_model(vocab_size=256)
    step = workloads.training_step(model, 2, 16, torch.float32, compiled=False)
    step()
    with FlopCounterMode(display=False) as counter:
        work = step()
    recomputed_logits = 2 * 30 * 256 * 128
    # We also count the few weights that are vectors.
    assert work.flops == pytest.approx(counter.get_total_flops() - recomputed_logits, rel=0.03)


def test_decoding_counts_only_the_tokens_that_were_sampled():
    def generate(self, requests, options):
        for reply, length in zip(requests[0].replies, (2, 7, 3), strict=True):
            reply.token_ids = [5] * length

    model = small_model()
    with mock.patch.object(Engine, "generate", generate):
        work = workloads.decoding(model, 3, 8, cuda_graphs=False)()
    stored = model.state_dict()
    weights = sum(x.numel() for name, x in stored.items() if not name.startswith(("emb", "ln_out")))
    state = 2 * (2 * 64 * 64 + 2 * 128)  # in each layer, two heads and two token shifts
    assert work == Work(12, 2 * 12 * weights, 4 * (7 * weights + 2 * 12 * state))


@pytest.mark.parametrize("factor", [100, torch.nan])
def test_a_compiled_step_that_computes_something_else_fails(factor):
    def compile_wrongly(self, blocks):
        blocks[1].ffn.register_forward_hook(lambda _, __, output: factor * output)

    with mock.patch.object(BlockCompiler, "compile", compile_wrongly):
        step = workloads.training_step(small_model(), 2, 16, torch.float32, compiled=True)
    with pytest.raises(RuntimeError, match="differs from an eager forward pass"):
        step()


def test_a_step_that_fell_back_to_eager_mode_is_not_reported_as_compiled():
    with mock.patch.object(BlockCompiler, "compile", lambda x, _: setattr(x, "has_failed", True)):
        step = workloads.training_step(small_model(256), 2, 4, torch.float32, compiled=True)
    with pytest.raises(RuntimeError, match="compile failed"):
        step()


class Wrong(Cpu):
    def forward(self, call):
        return super().forward(call._replace(state=0 * call.state))


class Unbuilt(Cpu):
    def forward(self, call):
        raise BuildError("there is no compiler")


@pytest.mark.parametrize(
    ("backend", "verdict", "status"),
    [(Wrong(), "FAILS: it differs", 1), (Unbuilt(), "could not be built: there is no", 0)],
)
def test_a_backend_that_does_not_work_is_not_timed(doctor, monkeypatch, backend, verdict, status):
    monkeypatch.setitem(registry.BACKENDS, "other", backend)  # which `auto` never reaches
    report = doctor(status)
    assert report["benchmark"]["checks"]["WKV-7, other"].startswith(verdict)
    assert [row["seconds"] for row in by_name(report).values()] == [1] * 5


def test_a_batch_that_does_not_fit_is_halved_and_a_crash_spares_the_rest(doctor, monkeypatch):
    def kernel_pass(backend, rows, *others):
        if rows > 2 or backend == "chunked":
            raise torch.OutOfMemoryError
        warnings.warn("Mind this.", stacklevel=1)
        return timing.kernel_pass(backend, rows, *others)

    monkeypatch.setattr(benchmark, "kernel_pass", kernel_pass)
    monkeypatch.setattr(workloads, "training_step", mock.Mock(side_effect=ValueError("Broken")))
    report = doctor(status=1)
    rows = by_name(report)
    assert rows["WKV-7 at width 128, cpu", 2, 16]["tokens"] == 32
    assert rows["WKV-7 at width 128, chunked", 1, 16]["problem"] == "out of memory"
    assert rows["Training step, eager", 2, 8]["problem"] == "FAILS: ValueError: Broken"
    assert rows["Decoding, eager", 3, 4]["tokens"] == 12
    assert "Mind this." in report["warnings"].values()


def test_no_measurement_starts_in_the_fifth_minute(doctor, monkeypatch):
    clock = itertools.count(step=80)
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(monotonic=clock.__next__))
    rows = list(by_name(doctor()).values())
    assert [row["seconds"] for row in rows] == [1, 1, None, None, None]
    assert rows[-1]["problem"].startswith("out of time")


@pytest.mark.parametrize(("gib", "billions"), [(7.6, 0.19), (22, 0.45), (47.5, 0.45), (79.1, 1.53)])
def test_a_gpu_gets_a_model_of_a_released_size(gib, billions):
    sizes = benchmark.choose_sizes(int(gib * 2**30))
    with torch.device("meta"):
        model = workloads.RWKV(Architecture.new(65536, 7, sizes.layers, sizes.width))
    assert sum(x.numel() for x in model.parameters()) / 1e9 == pytest.approx(billions, rel=0.02)


def test_the_report_is_markdown():
    measurements = [
        Measurement("Quick", (2, 500), 0.25, 1000, 0.1, "matmul"),
        Measurement("Large", (1, 8), problem="out of memory"),
    ]
    result = Benchmark("cpu", "float32", "RWKV-7", 5e12, 2e9, {"WKV-7": "a|b\nc"}, measurements)
    about, timings, notes = format_report(result, {"torch": "2"}, ["Mind\nthis."]).split("\n\n")
    for line in ("| Matmul throughput | 5,000 GFLOP/s |", "| 2.0 GB/s |", r"| WKV-7 | a\|b c |"):
        assert line in " ".join(about.split())
    header, rule, quick, large = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in timings.splitlines()
    )
    assert len(header) == len(rule) == len(large) and set("".join(rule)) == {"-"}
    assert quick == ["Quick", "2 x 500", "250.00", "4,000", "100.00", "matmul", "40.0%"]
    assert notes == "- Large, 1 x 8: out of memory\n- Mind this."


@pytest.mark.slow
def test_it_runs_at_its_real_sizes_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(benchmark, "_LAST_START_SECONDS", torch.inf)
    main(["doctor", "--benchmark"])
    timings = capsys.readouterr().out.split("\n\n")[1].splitlines()[2:]
    assert [row.split()[1] for row in timings] == [*["WKV-7"] * 2, "Training", *["Decoding,"] * 2]
    assert all(row.rstrip(" |").endswith("%") for row in timings)

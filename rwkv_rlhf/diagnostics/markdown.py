"""Formats the benchmark as Markdown, which reads well in a terminal and in a bug report."""

from collections.abc import Mapping, Sequence

from rwkv_rlhf.console import escape_controls
from rwkv_rlhf.diagnostics.benchmark import Benchmark, Measurement

_HEADER = ("Workload", "Batch", "ms", "Tokens/s", "Bound, ms", "Bound by", "Share of bound")


def format_report(benchmark: Benchmark, machine: Mapping[str, str], warnings: Sequence[str]) -> str:
    """Returns a table of the machine and the checks, a table of the timings, and any warnings."""
    about = {
        **machine,
        "Measured on": f"{benchmark.device}, in {benchmark.dtype}",
        "Model": f"{benchmark.model}, random weights",
        "Matmul throughput": f"{benchmark.flops_per_second / 1e9:,.0f} GFLOP/s",
        "Memory bandwidth": f"{benchmark.bytes_per_second / 1e9:,.1f} GB/s",
        **benchmark.checks,
    }
    problems = [f"{x.name}, {_batch(x)}: {x.problem}" for x in benchmark.measurements if x.problem]
    parts = [
        _table(("Setup", "Result"), list(about.items())),
        _table(_HEADER, [_cells(measurement) for measurement in benchmark.measurements]),
        "\n".join(f"- {_one_line(note)}" for note in (*problems, *warnings)),
    ]
    return "\n\n".join(filter(None, parts))


def _batch(measurement: Measurement) -> str:
    return "{} x {}".format(*measurement.batch)


def _cells(measurement: Measurement) -> list[str]:
    seconds, bound = measurement.seconds, measurement.bound_seconds
    if not (seconds and bound and measurement.tokens):
        return [measurement.name, _batch(measurement), "see below", "", "", "", ""]
    return [
        measurement.name,
        _batch(measurement),
        f"{1000 * seconds:,.2f}",
        f"{measurement.tokens / seconds:,.0f}",
        f"{1000 * bound:,.2f}",
        f"{measurement.bound_by}",
        f"{bound / seconds:.1%}",
    ]


def _one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[_one_line(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    # One long cell, such as a compiler's error, should not widen every row.
    widths = [min(max(map(len, column)), 48) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)

"""Averages the validation metrics over all validation data, and over each of its sources."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch import Tensor

from rwkv_rlhf.data.files.sources import split_part
from rwkv_rlhf.options.data_sources import DataSource, parse_sources
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.mean_metrics import MeanMetrics

# Other metrics are named val/GROUP/..., so a source with such a name would be mistaken for them.
_METRIC_GROUPS = {"reward", "monitor", "logged", "accuracy", "rmse", "constant_rmse"}


class ValidationMetrics(MeanMetrics):
    """Accumulates the validation metrics, overall and for each of several sources."""

    def __init__(self, context: RunContext) -> None:
        super().__init__()
        self._names = source_names(context.options.data.val)
        self._source_of_example = context.data.val_sources
        self._by_source = [MeanMetrics() for _ in self._names]
        self._current: MeanMetrics | None = None

    def add(self, name: str, values: Tensor | float) -> None:
        super().add(name, values)
        if self._current:
            self._current.add(name, values)

    def each_source(self, indices: list[int]) -> Iterator[list[int]]:
        """Yields a validation batch's indices, one source at a time.

        Until the next are yielded, whatever is added counts for that source too.
        """
        if not self._names:
            yield indices
            return
        sources = self._source_of_example[indices].tolist()
        for source in dict.fromkeys(sources):
            self._current = self._by_source[source]
            yield [index for index, own in zip(indices, sources, strict=True) if own == source]
        self._current = None

    def compute_sources_and_reset(
        self, overall: Metrics, derive: Callable[[Metrics], Metrics]
    ) -> Metrics:
        """Returns each source's value of the metrics in `overall`, as `val/NAME/...`.

        `derive` turns a source's means into its metrics. All ranks must call this together.
        """
        metrics = {}
        for source, means in zip(self._names, self._by_source, strict=True):
            for name, value in derive(means.compute_and_reset()).items():
                if name in overall:  # the other means only serve to compute something else
                    metrics[f"val/{source}/{name.removeprefix('val/')}"] = value
        return metrics


def source_names(sources: Sequence[DataSource]) -> list[str]:
    """Returns the name of each source in the metrics, or no names for a single source.

    A name is the file's stem. Sources that would share a name also get their `#PART`, or else
    their folder's name, or else their position in the list.
    """
    if len(sources) < 2:
        return []
    candidates = [_candidate_names(source.path) for source in parse_sources(sources)]
    names: dict[int, str] = {}
    for level in zip(*candidates, strict=True):
        wanted = {at: name for at, name in enumerate(level) if at not in names}
        uses = Counter([*wanted.values(), *names.values(), *_METRIC_GROUPS])
        names |= {at: name for at, name in wanted.items() if uses[name] == 1}
    for at, (stem, *_) in enumerate(candidates):
        if at not in names:
            name = f"{stem}_{at + 1}"
            while name in names.values():
                name += "_"
            names[at] = name
    return [names[at] for at in range(len(sources))]


def _candidate_names(source: str) -> list[str]:
    """Returns the names that a source may have, shortest first."""
    if isinstance(source, PythonObject):
        return ["rows"] * 3
    name, part = split_part(source)
    path = Path(re.sub(r"\.gz$", "", name, flags=re.IGNORECASE))
    # A folder or a hub id has no suffix, but its name may hold a dot, as in v0.1.
    has_suffix = re.fullmatch(r"\.[A-Za-z]\w*", path.suffix)
    stem, folder = _as_name(path.stem if has_suffix else path.name), _as_name(path.parent.name)
    stem = stem or folder or "source"  # the stem of parts/*.jsonl is only a wildcard
    return [stem, _as_name(f"{stem}_{part or ''}"), _as_name(f"{folder}_{stem}_{part or ''}")]


def _as_name(text: str) -> str:
    """Replaces the characters that a logger would reject in a metric's name, or read as a path."""
    return re.sub(r"[^\w.-]+", "_", text).strip("_.")

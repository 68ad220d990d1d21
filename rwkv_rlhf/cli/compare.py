"""The `rwkv-rlhf compare` command, which compares the options and metrics of training runs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError, describe_missing_path, did_you_mean
from rwkv_rlhf.options.commands import CompareOptions
from rwkv_rlhf.options.config_file import read_config_file
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.runs.best_metric import Direction, best_row, known_direction, split_direction
from rwkv_rlhf.runs.folder import RunFolder
from rwkv_rlhf.runs.history import Metrics, read_metrics
from rwkv_rlhf.runs.plots import COMPARISON_MARK, plot_comparison, usual_metrics
from rwkv_rlhf.storage.checkpoint import DamagedCheckpointError
from rwkv_rlhf.storage.ownership import has_mark
from rwkv_rlhf.support.json_files import to_json


def compare(options: CompareOptions) -> None:
    """Prints the options that differ between runs and their metrics, and can plot the curves."""
    folders = _find_runs(options.runs)
    target = Path(options.to).expanduser() if options.to else None
    if target and target.exists() and not has_mark(target, b"\x89PNG", COMPARISON_MARK):
        raise UserError(
            f"{target} exists, and is not an earlier comparison. Name another with --to."
        )
    runs = {name: read_metrics(folder.metrics) for name, folder in folders.items()}
    last = {name: {x: y for row in rows for x, y in row.items()} for name, rows in runs.items()}
    logged = {metric for values in last.values() for metric in values}
    for metric in set(options.metrics) - logged:
        raise UserError(f"No run has the metric {metric}.{did_you_mean(metric, logged)}")
    configs = {
        name: _dotted(hide_in_options(read_config_file(str(x.config))))
        for name, x in folders.items()
    }
    monitors = [_monitor(config)[0] for config in configs.values()]
    if not (metrics := options.metrics or usual_metrics(runs, monitors)):
        raise UserError("None of these runs has logged a step yet.")

    names = dict.fromkeys(name for config in configs.values() for name in config)
    differing = {
        name: values
        for name in names
        if len(set(map(repr, (values := _across(configs, name)).values()))) > 1
        and name != "output_dir"
    }
    results = {metric: _across(last, metric) for metric in ("step", *metrics)}
    by_run = {x: _best_values(folders[x], runs[x], configs[x], metrics) for x in runs}
    best = {metric: _across(by_run, metric) for metric in metrics}
    if options.json:
        print(to_json({"options": differing, "metrics": results, "best": best}))
    else:
        _print_tables(list(runs), differing, results, best)
    if target:
        plot_comparison(runs, metrics, target)
        console.info(f"The curves are in {target}.")


def _find_runs(names: Sequence[str]) -> dict[str, RunFolder]:
    """Returns the run folders, each keyed by its path relative to their common parent."""
    paths = list(dict.fromkeys(Path(name).expanduser().resolve() for name in names))
    for path in paths:
        if not path.exists():
            raise UserError(describe_missing_path(path))
        if not RunFolder(path).config.is_file():
            raise UserError(f"{path} has no config.yaml. Name a run's output_dir.")
    if len(paths) < 2:
        raise UserError("Name at least two runs: rwkv-rlhf compare RUN RUN.")
    common = os.path.commonpath([path.parent for path in paths])
    return {str(path.relative_to(common)): RunFolder(path) for path in paths}


def _monitor(config: Mapping[str, Any]) -> tuple[str, Direction | None]:
    return split_direction(config.get("checkpoint.monitor") or "")


def _best_values(
    folder: RunFolder, rows: Sequence[Metrics], config: Mapping[str, Any], metrics: Sequence[str]
) -> dict[str, dict[str, float]]:
    """Returns the best `value` and its `step`, for each metric whose direction is known.

    Like the best checkpoint, it leaves out the steps before a resume that changed the validation.
    """
    for newest in folder.checkpoints()[-1:]:
        with suppress(DamagedCheckpointError):
            since = newest.read_metadata().best_since
            rows = [row for row in rows if row["step"] >= since]
    best, (monitor, given) = {}, _monitor(config)
    for name in metrics:
        direction = known_direction(name, config.get("reward.weights"))
        if name == monitor and given:
            direction = given
        if direction and (row := best_row(rows, name, direction)):
            best[name] = {"value": row[name], "step": row["step"]}
    return best


def _dotted(config: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        name = f"{prefix}{key}"
        flat |= _dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def _across(by_run: Mapping[str, Mapping[str, Any]], name: str) -> dict[str, Any]:
    """Returns each run's value of the option or metric `name`, or None if the run lacks it."""
    return {run: own.get(name) for run, own in by_run.items()}


def _print_tables(
    runs: Sequence[str],
    differing: Mapping[str, Mapping[str, Any]],
    results: Mapping[str, Mapping[str, Any]],
    best: Mapping[str, Mapping[str, Any]],
) -> None:
    rows: list[list[object]] = [
        [name, *("null" if value is None else str(value) for value in values.values())]
        for name, values in differing.items()
    ]
    title = "Options that differ"
    console.out.print(console.table(("", *runs), rows, title) if rows else "No option differs.")
    rows = [
        [name, *(_describe(own[run], best.get(name, {}).get(run)) for run in runs)]
        for name, own in results.items()
    ]
    console.out.print(console.table(("", *runs), rows, "Last values, and the best"))


def _describe(last: float | None, best: Mapping[str, float] | None) -> str:
    text = "" if last is None else console.format_cell(last)
    if best:
        text += f" (best {console.format_cell(best['value'])} at step {best['step']})"
    return text

"""Says whether higher or lower values of a metric are better, and finds a run's best value."""

import math
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Literal

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.runs.history import Metrics

Direction = Literal["min", "max"]

# A metric such as the KL or the reply length is absent, since neither direction is always better.
_DIRECTIONS: dict[str, Direction] = {
    "loss": "min",
    "sft_loss": "min",
    "accuracy": "max",
    "first_error_f1": "max",
    "errors_found": "max",
    "clean_accepted": "max",
    "score": "max",
    "objective": "max",
}
# In STAGE/GROUP/NAME, the user chooses the name, so only the group has a meaning.
_GROUP_DIRECTIONS: dict[str, Direction | None] = {
    "accuracy": "max",
    "rmse": "min",
    "constant_rmse": None,
    "reward": "max",
    "monitor": "max",
    "logged": None,
}


def known_direction(name: str, reward_weights: Sequence[float] | None) -> Direction | None:
    """Returns which values of the metric are better, or None if its name does not settle that.

    With a negative weight in `reward.weights`, a single source's reward may be a penalty.
    """
    _, *parts = name.split("/")
    for group in parts[:-1]:
        if group == "reward" and min(reward_weights or [0]) < 0:
            return None
        if group in _GROUP_DIRECTIONS:
            return _GROUP_DIRECTIONS[group]
    return _DIRECTIONS.get(parts[-1]) if parts else None


def split_direction(monitor: str) -> tuple[str, Direction | None]:
    """Splits a value of `checkpoint.monitor` into the metric's name and any `:min` or `:max`."""
    name, _, suffix = monitor.rpartition(":")
    if suffix == "min":
        return name, "min"
    return (name, "max") if suffix == "max" else (monitor, None)


def check_is_logged(monitor: str, names: Collection[str]) -> None:
    """Raises UserError unless `checkpoint.monitor` is one of the names, which may end in `*`."""
    name, _ = split_direction(monitor)
    if not any(fnmatchcase(name, pattern) for pattern in names):
        raise UserError(
            f"checkpoint.monitor is {name}, which this run does not log at validation."
            f"{did_you_mean(name, names)} It logs: {', '.join(names)}."
        )


def best_row(rows: Sequence[Metrics], name: str, direction: Direction) -> Metrics | None:
    """Returns the first row with the metric's best finite value, or None if no row has one."""
    logged = [row for row in rows if math.isfinite(row.get(name, math.nan))]
    sign = 1 if direction == "max" else -1
    return max(logged, key=lambda row: sign * row[name], default=None)

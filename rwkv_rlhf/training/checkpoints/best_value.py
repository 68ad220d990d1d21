"""Tracks the best value of the monitored metric, for as long as its values can be compared."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.online import PolicyGradientRunOptions
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.best_metric import check_is_logged, known_direction, split_direction
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.setup.stored_options import inherited_options


def choose_monitor(
    context: RunContext, default: MonitoredMetric, metric_names: Sequence[str]
) -> MonitoredMetric:
    """Returns the metric in `checkpoint.monitor`, or `default` if that option is unset.

    Raises UserError if the metric is not among `metric_names`, which are given without `val/`, or
    if it is unclear which of its values are better.
    """
    options = context.options
    if not (monitor := options.checkpoint.monitor):
        return default
    if not context.data.val:
        raise UserError(
            "checkpoint.monitor needs validation data. Set data.val or data.val_fraction."
        )
    check_is_logged(monitor, [f"val/{name}" for name in metric_names])
    name, direction = split_direction(monitor)
    weights = options.reward.weights if isinstance(options, PolicyGradientRunOptions) else None
    if not (direction := direction or known_direction(name, weights)):
        raise UserError(
            f"Say whether a higher or a lower {name} is better: --checkpoint.monitor {name}:max, "
            f"or --checkpoint.monitor {name}:min."
        )
    best = "highest" if direction == "max" else "lowest"
    console.info(f"The best checkpoint is the one with the {best} {name}.")
    return MonitoredMetric(name, direction)


class BestValue:
    """Tracks the best validation result so far, which decides the best checkpoint.

    A resumed run carries the result over, unless the validation data, the loss or the metric has
    changed. Then it starts afresh from step `since`. A loss is stored negated, so higher is always
    better.
    """

    def __init__(
        self,
        context: RunContext,
        monitor: MonitoredMetric,
        settings: list[Any],
        takeover: TakeoverPlan,
    ) -> None:
        """Restores the best value from the resumed checkpoint, if it is still comparable.

        `settings` lists everything that affects the metric, besides the weights and the validation
        data.
        """
        self._monitor, self._warns_if_absent = monitor, bool(context.options.checkpoint.monitor)
        criterion = to_json([monitor.name, context.data.val_digest, settings])
        self.criterion = hashlib.sha256(criterion.encode()).hexdigest()[:16]
        self.value: float | None = None
        self.since = 0
        if not takeover.resume_from:
            return
        stored = takeover.resume_from.read_metadata()
        if stored.best_criterion:
            is_comparable = stored.best_criterion == self.criterion
        else:
            is_comparable = not settings and _names_same_data(context.options, takeover)
        if is_comparable:
            self.since = stored.best_since
            if takeover.continues_in_place:  # a new folder lacks the best checkpoint
                self.value = stored.best_signed_monitor_value
        elif (stored.best_signed_monitor_value, stored.signed_monitor_value) != (None, None):
            self.since = stored.step + 1
            console.info(
                "The validation data, the objective or checkpoint.monitor has changed, so the best "
                f"{monitor.name} counts from step {self.since} on."
            )

    def signed(self, validated: Metrics) -> float | None:
        """Returns the monitored metric, negated if lower is better.

        It returns None if the metric is missing from `validated` or is not finite.
        """
        name, mode = self._monitor
        value = validated.get(name)
        if value is None or not math.isfinite(value):
            return None
        return value if mode == "max" else -value

    def update(self, validated: Metrics) -> bool:
        """Records the monitored metric if it is the best so far, and returns whether it was."""
        value = self.signed(validated)
        if validated and value is None and self._warns_if_absent:
            self._warns_if_absent = False
            console.info(
                f"Warning: this validation gave no value of {self._monitor.name}, so it cannot "
                "give the best checkpoint. Check the validation data, and checkpoint.monitor.",
                "yellow",
            )
        improved = value is not None and (self.value is None or value > self.value)
        if improved:
            self.value = value
        return improved


def _names_same_data(options: RunOptions, takeover: TakeoverPlan) -> bool:
    """Returns whether the resumed run's `config.yaml` names the same validation data.

    This is the fallback for a checkpoint that stores no `best_criterion`. If there is no config to
    compare with, it returns True.
    """
    if not (takeover.continues_in_place and takeover.folder.config.is_file()):
        return True
    stored, data = inherited_options(takeover.folder.config, type(options), ()), options.data
    return (
        stored.get("data.val") == data.val and stored.get("data.val_fraction") == data.val_fraction
    )

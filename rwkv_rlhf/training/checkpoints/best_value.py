"""Tracks the best value of the monitored metric, for as long as its values can be compared."""

import hashlib
import math
from typing import Any

from rwkv_rlhf import console
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.setup.stored_options import inherited_options


class BestValue:
    """Tracks the best validation result so far, which decides the best checkpoint.

    A resumed run carries the result over, unless the validation data or the loss has changed. Then
    it starts afresh from step `since`. A loss is stored negated, so higher is always better.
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
        self._monitor = monitor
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
        elif stored.best_signed_monitor_value is not None:
            self.since = stored.step + 1
            console.info(
                "The validation data or the objective has changed, so the best "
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

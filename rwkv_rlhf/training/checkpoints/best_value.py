"""Tracks the best value of the monitored metric, for as long as its values can be compared."""

import hashlib
import math

from rwkv_rlhf import console
from rwkv_rlhf.runs.takeover import TakeoverPlan
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup.stored_options import inherited_options


class BestValue:
    """Values are signed, so that higher is better. Those from before step `since` do not count."""

    def __init__(self, module: TrainingModule, takeover: TakeoverPlan) -> None:
        self._module = module
        settings = [module.monitor.name, module.context.data.val_digest, module.monitor_settings()]
        self.criterion = hashlib.sha256(to_json(settings).encode()).hexdigest()[:16]
        self.value: float | None = None
        self.since = 0
        if not takeover.resume_from:
            return
        stored = takeover.resume_from.read_metadata()
        if stored.best_criterion:
            is_comparable = stored.best_criterion == self.criterion
        else:
            is_comparable = not module.monitor_settings() and _names_same_data(module, takeover)
        if is_comparable:
            self.since = stored.best_since
            if takeover.continues_in_place:  # elsewhere, the best checkpoint is not at hand
                self.value = stored.best_signed_monitor_value
        elif stored.best_signed_monitor_value is not None:
            self.since = stored.step + 1
            console.info(
                "The validation data or the objective has changed, so the best "
                f"{module.monitor.name} counts from step {self.since} on."
            )

    def current(self) -> float | None:
        """Returns the value at the step that has just ended, or None if it was not validated."""
        module, (name, mode) = self._module, self._module.monitor
        value = module.validation_results.get(module.completed_steps, {}).get(name)
        if value is None or not math.isfinite(value):
            return None
        return value if mode == "max" else -value

    def update(self) -> bool:
        """Takes the current value if it is the best so far, and tells whether it was."""
        value = self.current()
        improved = value is not None and (self.value is None or value > self.value)
        if improved:
            self.value = value
        return improved


def _names_same_data(module: TrainingModule, takeover: TakeoverPlan) -> bool:
    """For a checkpoint with no criterion, only `config.yaml` tells what it was validated on."""
    if not (takeover.continues_in_place and takeover.folder.config.is_file()):
        return True
    stored, data = (
        inherited_options(takeover.folder.config, type(module.options), ()),
        module.options.data,
    )
    return (stored.get("data.val"), stored.get("data.val_fraction")) == (
        data.val,
        data.val_fraction,
    )

"""Detects reward hacking: the trained reward rises while a reward that is only watched falls."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf import console

_SIGNIFICANCE = 0.01  # of a monitor's fall, over all pairs of validations so far
_MIN_RISE = 2.0  # of the trained reward, in standard errors
_FEW_PROMPTS = 20


class _Peak(NamedTuple):
    """The validation at which a monitor was highest. The tensors are [prompts]."""

    step: int
    scores: Tensor
    monitor: Tensor
    warning: str = ""  # once the monitor has fallen from here


class _Change(NamedTuple):
    """The change of a mean reward between two validations, on the prompts that both scored."""

    before: float
    after: float
    z: float  # after - before, in standard errors


class HackingDetector:
    """Warns when a monitor has fallen from its peak, and the trained reward has risen since then.

    Each validation has the same prompts, so both changes are judged by paired tests. A run warns
    once for each peak of each monitor.
    """

    def __init__(self, names: Sequence[str], prompts: int, criterion: str) -> None:
        """`criterion` is a hash of the settings that must be equal for validations to compare."""
        self._criterion, self._peaks = criterion, dict[str, _Peak]()
        self._validations, self._last_step = 0, -1
        self._scores = torch.full([prompts], math.nan)
        self._monitors = {name: self._scores.clone() for name in names}
        if prompts < _FEW_PROMPTS:
            console.info(
                f"Warning: {prompts} validation prompts may be too few to tell a monitor's fall "
                "from noise, so reward hacking may go unreported. Use 50 or more.",
                "yellow",
            )

    @property
    def warnings(self) -> list[str]:
        """The warnings about those monitors that have not recovered since."""
        return [peak.warning for peak in self._peaks.values() if peak.warning]

    def record(self, indices: list[int], scores: Tensor, monitors: Mapping[str, Tensor]) -> None:
        """Records the mean rewards of the prompts at `indices`, with NaN where there is none."""
        self._scores[indices] = scores
        for name, values in monitors.items():
            self._monitors[name][indices] = values

    def finish_validation(self, step: int) -> None:
        """Compares the recorded rewards with each monitor's peak, and prints any new warning."""
        if step == self._last_step:  # a resumed run has repeated its last validation
            return
        self._validations, self._last_step = self._validations + 1, step
        for name, values in self._monitors.items():
            if values.isnan().all():
                continue
            peak = self._peaks.get(name)
            if peak is None or (fall := _paired_change(peak.monitor, values)).z >= 0:
                self._peaks[name] = _Peak(step, self._scores.clone(), values.clone())
                continue
            rise = _paired_change(peak.scores, self._scores)
            if not peak.warning and -fall.z > self._min_fall() and rise.z > _MIN_RISE:
                warning = (
                    f"the policy may be exploiting its reward. From step {peak.step} to step "
                    f"{step}, val/score rose from {rise.before:.3f} to {rise.after:.3f}, while "
                    f"val/monitor/{name} fell from {fall.before:.3f} to {fall.after:.3f}, by "
                    f"{-fall.z:.1f} standard errors. Read val_samples.jsonl, and raise kl_coef or "
                    "improve the reward."
                )
                self._peaks[name] = peak._replace(warning=warning)
                console.info(f"Warning: {warning}", "yellow")

    def state(self) -> dict[str, Any]:
        """Returns the state for a checkpoint, as JSON values. The keys must not be renamed."""
        peaks = {
            name: [peak.step, _as_json(peak.scores), _as_json(peak.monitor), peak.warning]
            for name, peak in self._peaks.items()
        }
        counts = {"validations": self._validations, "last_step": self._last_step}
        return {"criterion": self._criterion, **counts, "peaks": peaks}

    def load_state(self, state: Mapping[str, Any] | None) -> None:
        """Restores what `state` returned, unless the earlier validations are not comparable."""
        if not state or state["criterion"] != self._criterion:
            return
        self._validations, self._last_step = state["validations"], state["last_step"]
        self._peaks = {
            name: _Peak(step, _from_json(scores), _from_json(monitor), warning)
            for name, (step, scores, monitor, warning) in state["peaks"].items()
        }

    def _min_fall(self) -> float:
        """Returns the fall, in standard errors, that noise is unlikely to explain.

        Any earlier validation could have been the peak, and any later one could have warned, so
        the significance is divided among all their pairs (Bonferroni's correction).
        """
        return NormalDist().inv_cdf(1 - _SIGNIFICANCE / math.comb(self._validations, 2))


def _paired_change(before: Tensor, after: Tensor) -> _Change:
    """Tests the per-prompt differences d against 0, with z = sum(d) / sqrt(sum(d^2)).

    The standard error is taken around 0 and not around the mean, as in McNemar's test. So z is at
    most sqrt(prompts), and a few prompts that happen to move alike cannot look certain.
    """
    both = ~(before.isnan() | after.isnan())
    before, after = before[both].double(), after[both].double()
    spread = float((after - before).norm())
    z = float((after - before).sum()) / spread if spread else 0.0
    return _Change(float(before.mean()), float(after.mean()), z)


def _as_json(values: Tensor) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _from_json(values: Sequence[float | None]) -> Tensor:
    return torch.tensor([math.nan if value is None else value for value in values])

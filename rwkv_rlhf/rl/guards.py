"""Notices a policy that is going wrong."""

import math
from statistics import mean

from rwkv_rlhf import console
from rwkv_rlhf.errors import TrainingError
from rwkv_rlhf.rl.rollout import Rollout


def check_kl(rollout: Rollout, max_kl: float | None) -> None:
    """Raises TrainingError if the replies' mean KL is past the limit, or not finite."""
    kl = float(rollout.kl.mean())
    if not math.isfinite(kl):
        raise TrainingError("The policy's outputs are not finite. Lower optim.lr.")
    if max_kl is not None and kl > max_kl:
        raise TrainingError(
            f"A reply's KL from the reference model is {kl:.3g} nats, and max_kl is {max_kl:g}. "
            "Raise kl_coef or lower optim.lr; or, if the samples look sound, raise max_kl."
        )


class CollapseDetector:
    """Warns once, when most replies are empty or the entropy is a twentieth of the first."""

    def __init__(self) -> None:
        self.initial_entropy: float | None = None
        self._has_warned = False

    def warn_if_collapsed(self, rollout: Rollout, iteration: int) -> None:
        """`iteration` counts from 1."""
        empty = mean(
            not text.strip() for group in rollout.completion_groups for text in group.texts
        )
        entropy = float(rollout.entropy[rollout.loss_mask].mean())
        self.initial_entropy = self.initial_entropy or entropy
        if not self._has_warned and (empty > 0.5 or entropy < self.initial_entropy / 20):
            self._has_warned = True
            console.info(
                f"Warning: the policy may have collapsed. At iteration {iteration}, "
                f"{empty:.0%} of replies are empty, and entropy has gone from "
                f"{self.initial_entropy:.3g} to {entropy:.3g}. "
                "Read samples.jsonl, and check the reward or raise kl_coef.",
                "yellow",
            )

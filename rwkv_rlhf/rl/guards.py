"""Detects failing RL runs: a KL that is too high, a collapsed policy, or a constant reward."""

from collections.abc import Sequence
from statistics import mean

import torch

from rwkv_rlhf import console
from rwkv_rlhf.errors import TrainingError
from rwkv_rlhf.generation.decoding.requests import Request
from rwkv_rlhf.objectives.grpo import is_flat
from rwkv_rlhf.rl.rollout import Rollout

_FLAT_ITERATIONS = 3


def check_kl(rollout: Rollout, max_kl: float | None) -> None:
    """Raises TrainingError if the replies' mean KL is past the limit, or not finite."""
    kl = rollout.kl.mean()
    if not kl.isfinite():
        raise TrainingError("The policy's outputs are not finite. Lower optim.lr.")
    if max_kl is not None and kl > max_kl:
        raise TrainingError(
            f"A reply's KL from the reference model is {kl:.3g} nats, and max_kl is {max_kl:g}. "
            "Raise kl_coef or lower optim.lr. But the KL is a sum over a reply's "
            f"{rollout.loss_mask.sum(-1).float().mean():.0f} tokens, so a healthy run "
            "with long replies can exceed it too: if the samples look good, raise max_kl "
            "or set it to null."
        )


class CollapseDetector:
    """Warns once if most replies are empty, or the entropy falls below 1/20 of its first value."""

    def __init__(self) -> None:
        self.initial_entropy: float | None = None
        self._has_warned = False

    def warn_if_collapsed(
        self, groups: Sequence[Request], rollout: Rollout, iteration: int
    ) -> None:
        """Warns if the replies suggest that the policy has collapsed. `iteration` counts from 1."""
        empty = mean(not text.strip() for each in groups for text in each.texts)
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


class FlatRewardDetector:
    """Warns once if, for several iterations in a row, all replies to each prompt score the same."""

    def __init__(self, total_steps: int) -> None:
        self._patience, self._in_a_row = min(_FLAT_ITERATIONS, total_steps), 0
        self._has_warned = False

    def warn_if_flat(self, scores: torch.Tensor) -> None:
        """Records an iteration's scores, and warns if they have been tied for too many iterations.

        `scores` is [prompts, samples]. With one sample per prompt, the prompts are compared with
        each other.
        """
        compared = scores if scores.shape[1] > 1 else scores.T
        self._in_a_row = self._in_a_row + 1 if is_flat(compared).all() else 0
        if self._has_warned or self._in_a_row < self._patience or scores.numel() == 1:
            return
        self._has_warned = True
        found = (
            "no reply has a score"
            if scores.isnan().all()
            else f"the mean is {scores.nanmean():.3g}"
        )
        console.info(
            f"Warning: in {self._in_a_row} iteration(s), all replies to a prompt scored alike "
            f"({found}), so the reward teaches nothing. Read samples.jsonl. The task may be too "
            "hard or too easy, or the reward wrong: a chat's completion is a list of messages.",
            "yellow",
        )

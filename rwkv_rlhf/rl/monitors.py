"""Scores validation replies with the rewards in `reward.monitor`, which are never trained on."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities.seed import isolate_rng

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.generation.decoding.requests import Request, total_scores
from rwkv_rlhf.options.reward_sources import (
    BUILTIN_REWARDS,
    ENVIRONMENT,
    JUDGE,
    TrainingRewardOptions,
)
from rwkv_rlhf.rewards.source import TrainerState
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.rl.hacking import HackingDetector
from rwkv_rlhf.support.json_files import to_json
from rwkv_rlhf.text import Tokenizer
from rwkv_rlhf.tools import Toolset
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.mean_metrics import MeanMetrics


class RewardMonitors:
    """Scores validation replies with the monitors, and hands the results to a `HackingDetector`.

    The global random generators are restored after loading and scoring, so training is the same
    with and without monitors.
    """

    def __init__(
        self,
        options: TrainingRewardOptions,
        context: RunContext,
        toolset: Toolset | None,
        settings: list[Any],
    ) -> None:
        """`settings` lists what else decides the replies and their scores, besides the weights."""
        _check_monitors(options, toolset, bool(context.data.val))
        trusted = context.options.model.trust_remote_code
        with isolate_rng(include_cuda=False):
            self.reward = WeightedReward(
                options.monitored(),
                context.data.columns,
                trusted,
                toolset,
                with_environment=ENVIRONMENT in options.monitor,
            )
        self.reward.check_records(lambda: (x.record for x in context.data.val if x.record))
        self.identity = self.reward.identity()
        criterion = to_json([context.data.val_digest, self.identity, settings])
        self.detector = HackingDetector(
            self.reward.names, len(context.data.val), hashlib.sha256(criterion.encode()).hexdigest()
        )

    def score(
        self, groups: Iterable[tuple[int, Request]], tokenizer: Tokenizer, state: TrainerState
    ) -> list[tuple[str, float]]:
        """Adds the monitors' rewards to the replies' scores, and returns the metrics they logged.

        The trained reward must have scored the replies already.
        """
        originals = dict(groups)
        copies = {
            number: replace(group, replies=list(map(replace, group.replies)))
            for number, group in originals.items()
        }
        with isolate_rng(include_cuda=False):
            logged = self.reward.score_as_they_come(copies.items(), tokenizer, state)
        for number, group in originals.items():
            for score, found in zip(group.scores, copies[number].scores, strict=True):
                score.monitors = dict(zip(self.reward.names, found.by_source, strict=True))
                score.extras |= {f"monitor/{name}": x for name, x in found.extras.items()}
        return [(f"monitor/{name}", value) for name, value in logged]

    def record(self, indices: list[int], groups: Sequence[Request], means: MeanMetrics) -> None:
        """Records the scored replies to the validation prompts at `indices`."""
        by_name = {}
        for name in self.reward.names:
            values = torch.tensor([[x.monitors[name] for x in group.scores] for group in groups])
            means.add(f"val/monitor/{name}", values[~values.isnan()])
            by_name[name] = values.nanmean(1)
        self.detector.record(indices, total_scores(groups).nanmean(1), by_name)


def _check_monitors(
    options: TrainingRewardOptions, toolset: Toolset | None, has_validation: bool
) -> None:
    if not has_validation:
        raise UserError("reward.monitor needs validation data. Set data.val or data.val_fraction.")
    if JUDGE in options.monitor and not options.judge.url:
        raise UserError(f"reward.monitor names {JUDGE}, and reward.judge.url is not set.")
    if ENVIRONMENT in options.monitor and not (toolset and toolset.gives_reward):
        raise UserError(f"reward.monitor names {ENVIRONMENT}, and no environment gives a reward.")
    words = [*BUILTIN_REWARDS, JUDGE, ENVIRONMENT]
    for name in options.monitored().model:
        if "/" not in name and not Path(name).expanduser().exists():
            raise UserError(
                f"reward.monitor names {name}, which is not a model's path or hub id, a URL, a "
                f"function as file.py:name or module:name, or one of: {', '.join(words)}."
                f"{did_you_mean(name, words)}"
            )

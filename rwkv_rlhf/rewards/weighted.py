"""The weighted sum of the sources, with every value checked."""

import asyncio
import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch

from rwkv_rlhf.errors import RewardError, UserError, describe_exception
from rwkv_rlhf.models.parameters import on_device
from rwkv_rlhf.options.online import RewardOptions
from rwkv_rlhf.rewards.classifier import ClassifierReward
from rwkv_rlhf.rewards.function import FunctionReward
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.rewards.source import Group, RewardSource
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.text.messages import without_prefill
from rwkv_rlhf.text.reasoning import split_reasoning


class WeightedReward:
    """Gives each reply's `score`, and with several sources their parts. Raises RewardError."""

    def __init__(
        self, options: RewardOptions, columns: Sequence[str], trusted: bool = False
    ) -> None:
        if not (options.model or options.function):
            raise UserError("Name a reward: --reward.model DIR, or --reward.function file.py:name.")
        functions = [FunctionReward(spec, columns, options.timeout) for spec in options.function]
        self.sources: list[RewardSource] = [*_models(options, trusted), *functions]
        self.strip_reasoning, self.offload = options.strip_reasoning, options.offload
        self._device = torch.device("cpu")
        self.weights = options.weights or [1.0] * len(self.sources)
        if len(self.weights) != len(self.sources) or not all(map(math.isfinite, self.weights)):
            raise UserError(
                f"reward.weights must be {len(self.sources)} number(s), one for each source."
            )

    def __call__(self, groups: Sequence[Group]) -> dict[str, list[float]]:
        texts = [text for group in groups for text in group.texts]
        for_models = list(map(self._as_shown_to_models, groups))
        opinions = []
        for source in self.sources:
            shown = groups if isinstance(source, FunctionReward) else for_models
            with on_device(source.models if self.offload else (), self._device):
                opinions.append(_checked(source, shown, texts))
        for text, values in zip(texts, zip(*opinions, strict=True), strict=True):
            if all(value is None for value in values):
                names = " and ".join(source.name for source in self.sources)
                raise RewardError(f"The reward {names} gave only None for the reply {text!r:.80}.")
        parts = torch.tensor(
            [[value or 0.0 for value in source_values] for source_values in opinions]
        )
        scores = {"score": (torch.tensor(self.weights)[:, None] * parts).sum(0).tolist()}
        for number, part in enumerate(parts if len(parts) > 1 else (), 1):
            scores[f"score_{number}"] = part.tolist()
        return scores

    def shorten_timeouts(self, seconds: float) -> None:
        """Of the functions, also for a call that is under way."""
        for source in self.sources:
            if isinstance(source, FunctionReward):
                source.time_limit.shorten(seconds)

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the sources' models. With `offload`, each goes there only while it scores."""
        self._device = device
        for source in self.sources:
            source.to(torch.device("cpu") if self.offload else device, dtype)

    def _as_shown_to_models(self, group: Group) -> Group:
        """Each reply holds the prefill already. One that never ends its reasoning has no answer."""
        record = group.record._replace(prompt=without_prefill(group.record.prompt))
        answers = [replace(reply, text=split_reasoning(reply.text)[1]) for reply in group.replies]
        return Group(record, answers if self.strip_reasoning else group.replies)


def _models(options: RewardOptions, trusted: bool) -> list[RewardSource]:
    """An ensemble comes first."""
    paths = {name: locate(name) for name in options.model}
    ours = [
        name
        for name, path in paths.items()
        if read_config(path) or not (path / "config.json").is_file()
    ]
    sources: list[RewardSource] = []
    if options.ensemble:
        sources.append(ensemble := ModelReward(ours, options.normalize, options.ensemble, trusted))
        if ensemble.size < 2:
            raise UserError(
                "reward.ensemble needs several of our reward models, or one with rm.heads."
            )
    for name, path in paths.items():
        if name not in ours:
            sources.append(ClassifierReward(str(path), options.label, name))
        elif not options.ensemble:
            sources.append(ModelReward([name], options.normalize, trusted=trusted))
    return sources


def _as_numbers(result: Any) -> list[float | None]:
    # Each of these would give numbers that are not rewards: its keys, characters or columns.
    if isinstance(result, Mapping | Set | str | bytes) or hasattr(result, "columns"):
        raise TypeError
    return [None if value is None else float(value) for value in result]


def _checked(source: RewardSource, groups: Sequence[Group], texts: list[str]) -> list[float | None]:
    try:
        result = source(groups)
    except RewardError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        raise RewardError(
            f"The reward {source.name} raised {describe_exception(error)}."
        ) from error
    try:
        values = _as_numbers(result)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise RewardError(
            f"The reward {source.name} must return a list of numbers, and returned {result!r:.80}."
        ) from None
    if len(values) != len(texts):
        raise RewardError(
            f"The reward {source.name} returned {len(values)} values for {len(texts)} replies."
        )
    for value, text in zip(values, texts, strict=True):
        if value is not None and not abs(value) <= torch.finfo(torch.float32).max:
            raise RewardError(f"The reward {source.name} gave {value} for the reply {text!r:.80}.")
    return values

"""Builds the sources of reward that the options name."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.models.reward.readouts import RatingReadout
from rwkv_rlhf.options.reward_sources import JudgeOptions, RewardOptions
from rwkv_rlhf.rewards.builtin import BUILTINS
from rwkv_rlhf.rewards.classifier import ClassifierReward
from rwkv_rlhf.rewards.function import FunctionReward
from rwkv_rlhf.rewards.judge import JudgeReward
from rwkv_rlhf.rewards.model import ModelReward
from rwkv_rlhf.rewards.remote import ServerReward
from rwkv_rlhf.rewards.source import EnvironmentReward, RewardSource
from rwkv_rlhf.storage.locate import locate
from rwkv_rlhf.storage.model_folder import read_config
from rwkv_rlhf.tools import Toolset


def build_sources(
    options: RewardOptions,
    columns: Sequence[str],
    trusted: bool,
    toolset: Toolset | None,
    with_environment: bool,
) -> list[RewardSource]:
    """Builds all configured reward sources, in the order that `reward.weights` refers to.

    The order is: models, functions, servers, the judge, the environment. Models are loaded last,
    because they take longest. Without `with_environment`, the environment's own reward is left out.
    """
    has_environment = bool(toolset and toolset.environment)
    sources = [_function(spec, options, columns, has_environment) for spec in options.function]
    sources += [ServerReward(url, options, columns) for url in options.url]
    if options.judge != JudgeOptions():
        sources.append(JudgeReward(options, columns))
    if (
        with_environment
        and toolset
        and toolset.gives_reward
        and (spec := toolset.options.environment)
    ):
        sources.append(EnvironmentReward(spec))
    return [*_models(options, trusted), *sources]


def is_our_reward_model(path: Path) -> bool:
    """Returns whether the path should load as our `RewardModel`, not as a Hugging Face model."""
    return bool(read_config(path)) or not (path / "config.json").is_file()


def _function(
    spec: str, options: RewardOptions, columns: Sequence[str], has_environment: bool
) -> RewardSource:
    if spec in BUILTINS:
        return BUILTINS[spec](spec, options, columns)
    if spec.isidentifier():
        raise UserError(
            f"{spec} must look like file.py:name or module:name, or be one of: "
            f"{', '.join(BUILTINS)}.{did_you_mean(spec, BUILTINS)}"
        )
    return FunctionReward(spec, columns, options, has_environment)


def _models(options: RewardOptions, trusted: bool) -> list[RewardSource]:
    """Loads the models in `reward.model`. An ensemble, if requested, comes first in the list."""
    paths = {name: locate(name) for name in options.model}
    ours = [name for name, path in paths.items() if is_our_reward_model(path)]
    sources: list[RewardSource] = []
    if options.ensemble:
        sources.append(ensemble := ModelReward(ours, options.normalize, options.ensemble, trusted))
        if ensemble.size < 2:
            raise UserError(
                "reward.ensemble needs several reward models trained by `rm`, or one with rm.heads."
            )
    for name, path in paths.items():
        if name not in ours:
            sources.append(ClassifierReward(str(path), options.label, name))
        elif not options.ensemble:
            sources.append(ModelReward([name], options.normalize, trusted=trusted))
    if options.attribute_weights:
        _set_attribute_weights(sources, options.attribute_weights)
    return sources


def _set_attribute_weights(sources: Sequence[RewardSource], weights: Mapping[str, float]) -> None:
    found = False
    for model in (
        x for source in sources if isinstance(source, ModelReward) for x in source.models
    ):
        if isinstance(model.readout, RatingReadout):
            model.readout = model.readout.with_weights(weights, "reward.attribute_weights")
            model.offset, model.scale = model.readout.normalization()
            found = True
    if not found:
        raise UserError("reward.attribute_weights needs a reward.model that learned from ratings.")

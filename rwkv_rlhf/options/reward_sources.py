"""The options of the reward sources, which score replies."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from rwkv_rlhf.options.run import Quantization
from rwkv_rlhf.options.validation import ranged
from rwkv_rlhf.redaction import hide_in_options
from rwkv_rlhf.support.imports import PythonObject

BUILTIN_REWARDS = ("math", "exact_match", "reasoning_format", "length_budget")
# How `reward.monitor` names the sources that have options of their own.
JUDGE, ENVIRONMENT = "reward.judge", "tools.environment"


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """An LLM judge that grades each reply. Its grade is scaled to a reward from 0 to 1."""

    url: str | None = None
    """Base URL of the OpenAI-compatible API that serves the LLM judge, such as
    http://127.0.0.1:8000/v1. If unset, no judge is used."""
    model: str | None = None
    """Name of the judge model in the API at reward.judge.url."""
    rubric: str | None = None
    """Grading instructions for the judge, which describe what makes a reply good."""
    columns: list[str] = field(default_factory=list)
    """Data columns to show the judge along with the reply, such as a reference answer."""
    max_grade: int = ranged(10, 1)
    """Top of the judge's grading scale, which starts at 0. The reward is grade / max_grade."""
    args: dict[str, Any] = field(default_factory=dict)
    """Additional fields for each request to the judge's API, such as {temperature: 0}."""
    api_key_env: str | None = None
    """Name of the environment variable that holds the judge's API key. If unset, OPENAI_API_KEY is
    used for OpenAI's own API, and no key is sent to any other server."""


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """The reward sources that score a reply. The reward is their weighted sum."""

    model: list[str] = field(default_factory=list)
    """Reward models that score the replies: the folder or hub id of a model trained with the rm
    command, or of a Hugging Face sequence classifier."""
    function: list[str] = field(default_factory=list)
    """Reward functions that score the replies: your own, as file.py:name or module:name, or the
    built-in math, exact_match, reasoning_format or length_budget."""
    weights: list[float] | None = None
    """Weight of each reward source in the total reward, in this order: models, functions, servers,
    the judge, the environment. If unset, all weights are 1."""
    normalize: bool = True
    """Whether to standardise the scores of reward models trained with the rm command, by the mean
    and standard deviation that are stored with each model."""
    attribute_weights: dict[str, float] = field(default_factory=dict)
    """Weights that combine the attributes of a reward model trained on ratings into one reward,
    such as {helpful: 1, verbose: -0.3}. If unset, the weights stored with the model are used."""
    ensemble: Literal["min", "mean_less_spread", "mean"] | None = None
    """How to combine all heads of all reward models trained with the rm command into one reward
    source: their minimum, their mean minus their standard deviation (mean_less_spread), or their
    mean. If unset, each model is a separate source."""
    strip_reasoning: bool = False
    """Whether reward models and judges see only the answer after </think>. Reward functions always
    get the whole reply."""
    timeout: float | None = ranged(None, 0, exclusive=True)
    """Time limit, in seconds, for one call of a reward function. If a call exceeds it, training
    saves a checkpoint and stops. If unset, there is no limit."""
    label: str | None = None
    """Class of a Hugging Face sequence classifier whose log-odds are the reward. If unset, the
    classifier's only output is used, or else its class named positive."""
    quantization: Quantization | None = None
    """Format in which reward models are held. nf4 stores the large matrices of each block in 4
    bits. If unset, they are held in the compute type, or in nf4 if they were trained so."""
    offload: bool = False
    """Whether to keep reward models in CPU memory, and move them to the GPU only for scoring."""
    overlap: bool = False
    """Whether to call async reward functions once per prompt, as soon as its replies are finished,
    so that scoring overlaps generation. Otherwise they are called once for the whole batch."""
    answer_column: str = "answer"
    """Data column, or nested path such as a.b[0], that holds the correct answer for the math and
    exact_match rewards."""
    length_budget: int | None = ranged(None, 1)
    """Reply length, in tokens, up to which the length_budget reward is 0. Beyond it, that reward
    falls linearly to -1 at twice this length. That reward requires this option."""
    url: list[str] = field(default_factory=list)
    """URLs of remote reward servers that implement OpenRLHF's API, such as
    http://127.0.0.1:5000/get_reward."""
    api_key_env: str | None = None
    """Name of the environment variable that holds the API key for the servers in reward.url. If
    unset, no key is sent."""
    judge: JudgeOptions = field(default_factory=JudgeOptions)
    concurrency: int = ranged(16, 1)
    """Maximum number of concurrent requests from each device to each reward server or judge."""
    request_timeout: float = ranged(120.0, 0, exclusive=True)
    """Time limit, in seconds, for one request to a reward server or judge."""
    retries: int = ranged(5, 0)
    """Number of times to retry a failed request to a reward server or judge. If the last retry
    fails, training saves a checkpoint and stops."""

    @property
    def is_given(self) -> bool:
        """Returns whether any reward model, function, server or judge is set."""
        return bool(self.model or self.function or self.url or self.judge != JudgeOptions())

    def deciding_values(self) -> dict[str, Any]:
        """Returns, by dotted name and without secrets, the options that can change a score."""
        values = asdict(self)
        for name in (
            "timeout",
            "offload",
            "concurrency",
            "request_timeout",
            "retries",
            "api_key_env",
        ):
            del values[name]
        if not self.quantization:  # stored settings lack the key
            del values["quantization"]
        return {f"reward.{x}": hide_in_options(value, f"reward.{x}") for x, value in values.items()}


@dataclass(frozen=True, kw_only=True)
class TrainingRewardOptions(RewardOptions):
    """The reward sources that score a reply. The reward is their weighted sum."""

    monitor: list[str] = field(default_factory=list)
    """Rewards that are scored at validation and never trained on, to detect reward hacking. Each is
    given as for reward.model, reward.function or reward.url, and shares their settings, including
    the key in reward.api_key_env. The words reward.judge and tools.environment make a monitor of
    the judge or of the environment's reward. Higher values must be better."""

    def trained(self) -> RewardOptions:
        """Returns the options of the sources that the policy is trained on."""
        values = {option.name: getattr(self, option.name) for option in fields(RewardOptions)}
        options = RewardOptions(**values)
        return replace(options, judge=JudgeOptions()) if JUDGE in self.monitor else options

    def monitored(self) -> RewardOptions:
        """Returns the options of the sources in `monitor`, which are not weighted or combined."""
        models, functions, urls = list[str](), list[str](), list[str]()
        for source in self.monitor:
            if source.lower().startswith(("http://", "https://")):
                urls.append(source)
            elif _is_function(source):
                functions.append(source)
            elif source not in (JUDGE, ENVIRONMENT):
                models.append(source)
        return replace(
            self.trained(),
            model=models,
            function=functions,
            url=urls,
            judge=self.judge if JUDGE in self.monitor else JudgeOptions(),
            weights=None,
            ensemble=None,
            attribute_weights={},
        )


def _is_function(source: str) -> bool:
    is_named = re.fullmatch(r".*\.py(:[\w.]*)?|[\w.]+:[\w.]+", source, re.DOTALL)
    return bool(is_named) or source in BUILTIN_REWARDS or isinstance(source, PythonObject)

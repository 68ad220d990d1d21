"""The options of what scores a reply."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from rwkv_rlhf.options.validation import ranged
from rwkv_rlhf.redaction import hide_in_options

BUILTIN_REWARDS = ("math", "exact_match", "reasoning_format", "length_budget")


@dataclass(frozen=True, kw_only=True)
class JudgeOptions:
    """A language model that grades each reply. The reward is from 0 to 1."""

    url: str | None = None
    """The base URL of an OpenAI-compatible API, such as http://127.0.0.1:8000/v1."""
    model: str | None = None
    """The model's name there."""
    rubric: str | None = None
    """What makes a reply good."""
    columns: list[str] = field(default_factory=list)
    """Columns of the data that the judge is shown too, such as a reference answer."""
    max_grade: int = ranged(10, 1)
    """Grades go from 0 to this."""
    args: dict[str, Any] = field(default_factory=dict)
    """Further fields of each request, such as temperature."""
    api_key_env: str | None = None
    """The environment variable that holds the key. Unset: OPENAI_API_KEY at OpenAI, else none."""


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """What scores a reply. Several sources are added up."""

    model: list[str] = field(default_factory=list)
    """A reward model's folder or hub id, or a Hugging Face sequence classifier's."""
    function: list[str] = field(default_factory=list)
    """file.py:name, module:name, math, exact_match, reasoning_format or length_budget."""
    weights: list[float] | None = None
    """One for each source: models, functions, servers, judge, environment. Unset: all 1."""
    normalize: bool = True
    """Standardise our reward models by the mean and standard deviation that they store."""
    attribute_weights: dict[str, float] = field(default_factory=dict)
    """For a model of ratings, as {helpful: 1, verbose: -0.3}. Unset: those of its training."""
    ensemble: Literal["min", "mean_less_spread", "mean"] | None = None
    """Join all heads of all our reward models into one source. Unset: each model is a source."""
    strip_reasoning: bool = False
    """Show reward models and judges only the answer after </think>. Functions get all."""
    timeout: float | None = ranged(None, 0, exclusive=True)
    """Seconds that one call of a function may take. Past them, the run saves and stops."""
    label: str | None = None
    """The class whose log-odds are a classifier's reward. Unset: its only one, or positive."""
    offload: bool = False
    """Keep reward models in the host's memory, and copy them to the GPU only to score."""
    overlap: bool = False
    """Call async functions for each prompt as its replies finish, and not once for the batch."""
    answer_column: str = "answer"
    """The column, or a path such as a.b[0], with the answer that math and exact_match expect."""
    length_budget: int | None = ranged(None, 1)
    """Tokens that length_budget leaves free. Its penalty rises to 1 at twice as many."""
    url: list[str] = field(default_factory=list)
    """A reward server's route, in OpenRLHF's shape, such as http://127.0.0.1:5000/get_reward."""
    api_key_env: str | None = None
    """The environment variable that holds that server's key, if it needs one."""
    judge: JudgeOptions = field(default_factory=JudgeOptions)
    concurrency: int = ranged(16, 1)
    """Requests at a time to each server or judge, from each device."""
    request_timeout: float = ranged(120.0, 0, exclusive=True)
    """Seconds that one request may take."""
    retries: int = ranged(5, 0)
    """Of a request that fails. After the last, the run saves and stops."""

    @property
    def is_given(self) -> bool:
        """Whether any source is named."""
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
        return {f"reward.{x}": hide_in_options(value, f"reward.{x}") for x, value in values.items()}

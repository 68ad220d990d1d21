"""The options of the commands that do not train."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rwkv_rlhf.options.generation import (
    MAX_PROMPT_TOKENS,
    EngineOptions,
    InferenceSamplingOptions,
    SamplingOptions,
    SearchOptions,
)
from rwkv_rlhf.options.reward_sources import RewardOptions
from rwkv_rlhf.options.run import ChatFormatOptions, DataOptions, ModelOptions, ReadOptions
from rwkv_rlhf.options.tools import ToolOptions
from rwkv_rlhf.options.validation import ranged


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """How a command that does not train loads its model."""

    trust_remote_code: bool = False
    """Let a Hugging Face model run the code in its repository."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The number format of the weights. States and rewards stay in float32."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(LoadOptions, ReadOptions):
    """Score responses with a reward model."""

    main_options: ClassVar = ("prompt", "response", "data", "json")

    model: list[str]
    """A reward model's folder or hub id. Several make an ensemble, and are normalised."""
    prompt: str = ""
    """The prompt."""
    image: list[str] = field(default_factory=list)
    """An image that it shows. Repeat the flag for each."""
    response: list[str] = field(default_factory=list)
    """A response to it. Repeat the flag for each."""
    data: list[str] = field(default_factory=list)
    """Score these files instead."""
    normalize: bool = False
    """Shift and scale to mean 0 and standard deviation 1 on the model's validation data."""
    spread: bool = False
    """Also give the standard deviation among an ensemble's members."""
    explain: bool = False
    """Colour each response by where the score of its prefix rose and fell."""
    json: bool = False
    """Print one JSON object for each record."""


@dataclass(frozen=True, kw_only=True)
class ChatToolOptions(ToolOptions):
    """What the model may call, and what answers its turns."""

    definitions: str | None = None
    """A JSON file with a list of tools that you play yourself: answer with /tool RESULT."""


@dataclass(frozen=True, kw_only=True)
class ChatOptions(ChatFormatOptions, LoadOptions):
    """Talk to a language model."""

    main_options: ClassVar = (
        "system",
        "sampling.max_new_tokens",
        "sampling.temperature",
        "sampling.thinking",
    )

    model: str
    """A file, a folder or a hub id."""
    state: str | None = None
    """A .pth with only a tuned initial state, to put on top of that model."""
    tokenizer: str | None = None
    """For a model that comes with none."""
    system: str = ""
    """A system message."""
    tools: ChatToolOptions = field(default_factory=ChatToolOptions)
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    seed: int | None = ranged(None, 0)
    """Unset: other replies each time."""
    best_of: int = ranged(1, 1)
    """Sample this many replies, and show the one that reward.model scores highest."""
    reward: RewardOptions = field(default_factory=RewardOptions)


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ChatFormatOptions, ReadOptions):
    """Write a language model's replies to a file of prompts.

    With a reward, it adds their scores. The output is a training file. If the command is stopped,
    run it again and it goes on.
    """

    main_options: ClassVar = (
        "samples",
        "sampling.max_new_tokens",
        "sampling.temperature",
        "sampling.thinking",
        "reward.model",
        "reward.function",
    )

    model: str
    """A file, a folder or a hub id."""
    data: list[str]
    """The prompts, in any layout that training reads."""
    to: str
    """The JSON Lines file to write."""
    samples: int = ranged(1, 1)
    """Replies to each prompt."""
    state: str | None = None
    """A .pth with only a tuned initial state, to put on top of the model."""
    tokenizer: str | None = None
    """For a model that comes with none."""
    trust_remote_code: bool = False
    """Let a Hugging Face model run the code in its repository."""
    device: list[str] = field(default_factory=list)
    """cpu, cuda:1 and so on. Repeat the flag for several. Unset: every GPU, or else the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number format of the weights. auto is the file's on a GPU, and float32 on a CPU."""
    max_prompt_tokens: int = ranged(MAX_PROMPT_TOKENS, 1)
    """A longer prompt is refused before any work starts."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    reward: RewardOptions = field(default_factory=RewardOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)
    search: SearchOptions = field(default_factory=SearchOptions)
    seed: int = ranged(0, 0)
    """Decides the replies."""
    overwrite: bool = False
    """Start again, in place of an earlier output."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Write a language model for other tools."""

    main_options: ClassVar = ("layout", "dtype")

    model: str
    """A file, a folder or a hub id."""
    state: str | None = None
    """A .pth with only a tuned initial state, to put on top of that model."""
    to: str
    """The .pth or .gguf file to write, or the folder for another layout."""
    layout: Literal["blinkdl", "transformers", "fla", "gguf"] = "blinkdl"
    """BlinkDL's; transformers', for RWKV-4; fla's, for RWKV-7; or llama.cpp's, for 6 and 7."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = "float32"
    """The number format; q8_0 is GGUF's. It says what a smaller one loses."""
    overwrite: bool = False
    """Replace an earlier export."""


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Show the size of the data cache, or clear it."""

    cache_dir: str | None = None
    """As data.cache_dir. Unset: ~/.cache/rwkv_rlhf/data."""
    clear: bool = False
    """Remove the tokenised data and the reference model's log-probabilities, and nothing else."""


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """Show versions, devices and compilers, and check the kernels."""

    json: bool = False
    """Print one JSON object."""


@dataclass(frozen=True, kw_only=True)
class DataCommandOptions:
    """Check a data file, and show it as the model will see it."""

    main_options: ClassVar = ("data.train", "task", "model.base", "json")

    data: DataOptions = field(default_factory=DataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    task: str | None = None
    """Read it as that command would, such as sft or rm. Unset: as its columns suggest."""
    attributes: list[str] = field(default_factory=list)
    """Read these columns as ratings, as rm.attributes does."""
    json: bool = False
    """Print one normalised record a line. For sft, dpo and kto, with the text that is trained."""


@dataclass(frozen=True, kw_only=True)
class EvalOptions(LoadOptions, ReadOptions):
    """Evaluate a reward model; or a policy, by any reward."""

    main_options: ClassVar = ("model", "policy", "baseline", "reward.function", "samples", "json")

    model: list[str] = field(default_factory=list)
    """A reward model's folder or hub id. Several make an ensemble. A classifier can judge too."""
    data: list[str]
    """Preferences, or the kind that the model learned from; or, with policy, prompts."""
    by: str | None = None
    """A column to break the accuracy down by. Unset: category or subset, where there is one."""
    step_threshold: float = ranged(0.5, 0, 1)
    """A process reward model takes a step for wrong if its probability is below this."""
    policy: str | None = None
    """A language model whose replies to judge."""
    baseline: str | None = None
    """Another, to compare it with."""
    reward: RewardOptions = field(default_factory=RewardOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)
    samples: int = ranged(1, 1)
    """Replies of each model to each prompt, for pass@k and the majority vote."""
    pass_source: str | None = None
    """The source that says what is correct. Unset: an answer check, or the first but models."""
    pass_threshold: float = 1.0
    """A reply is correct if that source gives it at least this."""
    best_of: int = ranged(1, 1)
    """Sample at least this many replies of the policy, for the curve of reward against n."""
    prompts: int = ranged(256, 1)
    """How many prompts to take from the data, at random."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    seed: int = ranged(0, 0)
    """Decides the prompts and the replies."""
    report: str | None = "eval.html"
    """The HTML file to write. It may replace an earlier report, but nothing else."""
    json: bool = False
    """Print one JSON object in place of the tables."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """Draw several runs' curves together, and list the options in which they differ."""

    runs: list[str]
    """The runs' folders. They need no flag."""
    metrics: list[str] = field(default_factory=list)
    """Those to draw, such as val/score. Unset: the usual ones."""
    to: str | None = "compare.png"
    """The PNG file to write. It may replace an earlier comparison, but nothing else."""
    json: bool = False
    """Print one JSON object in place of the tables."""


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    """Where a server listens."""

    host: str = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key in RWKV_RLHF_API_KEY."""
    port: int = ranged(8000, 0, 65535)
    """0 takes a free one."""


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ListenOptions):
    """Serve a reward model, or a policy, over HTTP."""

    main_options: ClassVar = ("host", "port")

    model: str
    """A file, a folder or a hub id."""
    name: str | None = None
    """The model's name in replies. Unset: as given in model."""
    state: str | None = None
    """A .pth with only a tuned initial state, to put on top of a policy."""
    tokenizer: str | None = None
    """For a policy that comes with none."""
    trust_remote_code: bool = False
    """Let a Hugging Face model run the code in its repository."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The number format of the weights. auto is float32, or on a GPU a policy's own."""
    max_body_bytes: int = ranged(2**20, 1)
    """Of a request. A larger one gets 413."""
    max_tokens: int = ranged(32_768, 1)
    """Of a request: all that it reads, and all that it may generate. More gets 422."""
    max_queue: int = ranged(256, 1)
    """Requests under way at a time. More get 429."""
    generation: EngineOptions = field(default_factory=EngineOptions)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(ListenOptions, LoadOptions, ReadOptions):
    """Open a page on which people compare replies.

    The database is a training file. If the command is stopped, run it again and it goes on.
    """

    main_options: ClassVar = ("to", "policy", "host", "port")

    data: list[str]
    """Prompts with several replies each, as generate writes them; or, with policy, prompts."""
    to: str
    """The .db file that keeps the answers."""
    policy: str | None = None
    """A language model to sample the replies from."""
    samples: int = ranged(2, 2)
    """Its replies to each prompt."""
    prompts: int = ranged(256, 1)
    """How many prompts it answers, from the first on."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    reward_model: list[str] = field(default_factory=list)
    """One with several heads, or several. The pairs on which they disagree most come first."""
    pairs_per_prompt: int = ranged(1, 1)
    """At most. Every prompt gets its first before any gets a second."""
    repeat_fraction: float = ranged(0.1, 0, 1)
    """The share of pairs that everyone is shown, to measure their agreement."""
    seed: int = ranged(0, 0)
    """Decides the replies, and the order of the pairs."""

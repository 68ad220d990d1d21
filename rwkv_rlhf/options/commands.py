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
    """Whether a Hugging Face model may run the code in its repository."""
    device: str = "auto"
    """Device to run the model on, such as cpu, cuda or cuda:1. auto uses a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Data type of the weights. auto is the precision that the model was trained or released in on
    a GPU, and float32 on a CPU. Recurrent states and rewards stay in float32."""


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(LoadOptions, ReadOptions):
    """Score responses with a reward model."""

    main_options: ClassVar = ("prompt", "response", "data", "to", "json")

    model: list[str]
    """Folder or hub id of the reward model. Several form an ensemble, with normalised scores."""
    prompt: str = ""
    """Prompt whose responses, given with --response, are scored."""
    image: list[str] = field(default_factory=list)
    """Path of an image that is part of the prompt. Repeat the flag for several images."""
    response: list[str] = field(default_factory=list)
    """Response to score for --prompt. Repeat the flag for several responses."""
    data: list[str] = field(default_factory=list)
    """Data files whose responses are scored, in place of --prompt and --response."""
    to: str | None = None
    """JSON Lines file to write the rows of --data to, with their scores, in the layout of the
    generate command. It can be used as training data. If unset, the scores are printed."""
    overwrite: bool = False
    """Whether to replace an existing output of this command, instead of resuming it."""
    normalize: bool = False
    """Whether to standardise scores by the model's validation mean and standard deviation."""
    spread: bool = False
    """Whether to also print the standard deviation of the scores of an ensemble's members."""
    explain: bool = False
    """Whether to colour each response's tokens by how much they raise or lower its score."""
    json: bool = False
    """Whether to print the scores as JSON, one object per record."""


@dataclass(frozen=True, kw_only=True)
class ChatToolOptions(ToolOptions):
    """The tools that the model may call, and the environment that responds to its turns."""

    definitions: str | None = None
    """JSON file with a list of tool schemas that have no implementation. When the model calls one
    of these tools, you type its result yourself, as /tool RESULT."""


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
    """Language model to chat with: a weights file, a model folder or a hub id."""
    state: str | None = None
    """Path of a .pth file from state tuning, whose initial RWKV state is loaded into the model."""
    tokenizer: str | None = None
    """Tokenizer for a model that has none: world, bytes, or a tokenizer.json's path or hub id."""
    system: str = ""
    """System prompt with which the conversation starts."""
    tools: ChatToolOptions = field(default_factory=ChatToolOptions)
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    seed: int | None = ranged(None, 0)
    """Random seed for sampling. If unset, the replies differ from one chat to the next."""
    best_of: int = ranged(1, 1)
    """Best-of-n sampling: this many replies are sampled for each of your messages, and the one that
    reward.model scores highest is shown."""
    reward: RewardOptions = field(default_factory=RewardOptions)


@dataclass(frozen=True, kw_only=True)
class GenerateOptions(ChatFormatOptions, ReadOptions):
    """Generate a language model's replies to a file of prompts.

    If a reward is given, the replies are also scored. The output can be used as training data. If
    the command is interrupted, run it again to resume.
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
    """Language model to generate with: a weights file, a model folder or a hub id."""
    data: list[str]
    """Data files with the prompts, in any layout that the training commands read."""
    to: str
    """JSON Lines file to write the replies to, one line per prompt."""
    samples: int = ranged(1, 1)
    """Number of replies to generate for each prompt."""
    state: str | None = None
    """Path of a .pth file from state tuning, whose initial RWKV state is loaded into the model."""
    tokenizer: str | None = None
    """Tokenizer for a model that has none: world, bytes, or a tokenizer.json's path or hub id."""
    trust_remote_code: bool = False
    """Whether a Hugging Face model may run the code in its repository."""
    device: list[str] = field(default_factory=list)
    """Device to generate on, such as cpu or cuda:1. Repeat the flag for several devices. If unset,
    every GPU is used, or the CPU if there is none."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Data type of the weights. auto is the precision that the model was trained or released in on
    a GPU, and float32 on a CPU. Recurrent states and rewards stay in float32."""
    max_prompt_tokens: int = ranged(MAX_PROMPT_TOKENS, 1)
    """Maximum prompt length, in tokens. A longer prompt is an error before generation starts."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    reward: RewardOptions = field(default_factory=RewardOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)
    search: SearchOptions = field(default_factory=SearchOptions)
    seed: int = ranged(0, 0)
    """Random seed for sampling the replies."""
    overwrite: bool = False
    """Whether to replace an existing output of this command, instead of resuming it."""


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """Export a language model in a format that other tools load."""

    main_options: ClassVar = ("layout", "dtype")

    model: str
    """Language model to export: a weights file, a model folder or a hub id."""
    state: str | None = None
    """Path of a .pth file from state tuning, whose initial RWKV state is loaded into the model."""
    template: Literal["chat", "bot"] | None = None
    """Chat format to write into the export: User: and Assistant: turns (chat), or the User✿…✿
    turns of newer G1 models (bot). If unset, it is the model's own."""
    to: str
    """Output path: a .pth file (blinkdl), a .gguf file (gguf), or a folder (other layouts)."""
    layout: Literal["blinkdl", "transformers", "fla", "gguf"] = "blinkdl"
    """Format to write: blinkdl (RWKV-LM's .pth), transformers (RWKV-4 only), fla
    (flash-linear-attention, RWKV-7 only) or gguf (llama.cpp, RWKV-6 and RWKV-7 only)."""
    dtype: Literal["float32", "bfloat16", "float16", "q8_0"] = "float32"
    """Data type of the exported weights. q8_0 is 8-bit quantisation, for GGUF only. For a type
    smaller than float32, the command reports how much of the fine-tuning survives rounding."""
    overwrite: bool = False
    """Whether to replace an earlier export at the output path."""


@dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """Show the size of the data cache, or clear it."""

    cache_dir: str | None = None
    """Cache folder, as set by data.cache_dir in training. If unset, ~/.cache/rwkv_rlhf/data."""
    clear: bool = False
    """Whether to delete the cached tokenised data and reference log-probabilities. Other files in
    the cache folder are kept."""


@dataclass(frozen=True, kw_only=True)
class DoctorOptions:
    """Show versions, devices and compilers, and check the kernels."""

    benchmark: bool = False
    """Whether to check every WKV backend, and to time the kernel, a training step and decoding
    beside the device's bounds. It runs on the first GPU, or else on the CPU, and prints Markdown to
    paste into a bug report."""
    json: bool = False
    """Whether to print the report as one JSON object."""


@dataclass(frozen=True, kw_only=True)
class DataCommandOptions:
    """Check a data file, and show it as the model will see it."""

    main_options: ClassVar = ("data.train", "task", "model.base", "json")

    data: DataOptions = field(default_factory=DataOptions)
    model: ModelOptions = field(default_factory=ModelOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    task: str | None = None
    """Training command, such as sft or rm, whose way of reading the data is checked. If unset, the
    kind of data is inferred from its columns."""
    attributes: list[str] = field(default_factory=list)
    """Columns to read as numeric ratings of a response, as rm.attributes does in training."""
    json: bool = False
    """Whether to print each parsed record as one line of JSON. For sft, dpo and kto, each line
    includes the text on which the loss is computed."""


@dataclass(frozen=True, kw_only=True)
class EvalOptions(LoadOptions, ReadOptions):
    """Evaluate a reward model on labelled data, or a language model against a reward."""

    main_options: ClassVar = ("model", "policy", "baseline", "reward.function", "samples", "json")

    model: list[str] = field(default_factory=list)
    """Folder or hub id of the reward model to evaluate. Several form an ensemble. With --policy,
    this model scores the replies, and may also be a Hugging Face sequence classifier."""
    data: list[str]
    """Evaluation data. For a reward model: preferences, or the kind of data that it was trained on
    (ratings or labelled steps). With --policy: prompts."""
    by: str | None = None
    """Column by whose values the accuracy is broken down. If unset, a column named category or
    subset is used, if there is one."""
    step_threshold: float = ranged(0.5, 0, 1)
    """Probability below which a process reward model's step counts as predicted wrong."""
    policy: str | None = None
    """Language model whose replies are sampled and scored. If unset, --model is evaluated."""
    baseline: str | None = None
    """Second language model, which answers the same prompts and is compared with --policy."""
    reward: RewardOptions = field(default_factory=RewardOptions)
    tools: ToolOptions = field(default_factory=ToolOptions)
    samples: int = ranged(1, 1)
    """Number of replies that each model samples per prompt, for pass@k and the majority vote."""
    pass_source: str | None = None
    """Name of the reward source that decides whether a reply is correct, for pass@k. If unset, it
    is math or exact_match if given, or else the first source that is not a reward model."""
    pass_threshold: float = 1.0
    """Minimum reward from --pass_source at which a reply counts as correct."""
    best_of: int = ranged(1, 1)
    """Largest n for which the policy's best-of-n reward is reported. At least this many replies are
    sampled per prompt."""
    prompts: int = ranged(256, 1)
    """Number of prompts to draw at random from the data: those that --policy answers, or those on
    which a reward model is probed for shortcuts."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    generation: EngineOptions = field(default_factory=EngineOptions)
    seed: int = ranged(0, 0)
    """Random seed for choosing the prompts and sampling the replies."""
    report: str | None = "eval.html"
    """Path of the HTML report to write. An earlier report is replaced, but no other file is."""
    json: bool = False
    """Whether to print the results as one JSON object instead of tables."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """Plot several runs' training curves together, and list the options in which they differ."""

    runs: list[str]
    """Output folders of the runs to compare. They can also be given as positional arguments."""
    metrics: list[str] = field(default_factory=list)
    """Metrics to plot, such as val/score. If unset, the main ones that the runs logged are plotted:
    score, objective, loss, accuracy, KL, entropy, reply length, tool calls, and those of
    reward.monitor and checkpoint.monitor."""
    to: str | None = "compare.png"
    """Path of the PNG plot to write. An earlier comparison is replaced, but no other file is."""
    json: bool = False
    """Whether to print the comparison as one JSON object instead of tables."""


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    """Where a server listens."""

    host: str = "127.0.0.1"
    """Address to listen on. A non-loopback address requires an API key in RWKV_RLHF_API_KEY."""
    port: int = ranged(8000, 0, 65535)
    """TCP port to listen on. 0 picks a free port."""


@dataclass(frozen=True, kw_only=True)
class ServeOptions(ListenOptions):
    """Serve a reward model or a language model over HTTP."""

    main_options: ClassVar = ("host", "port")

    model: str
    """Reward model or language model to serve: a weights file, a model folder or a hub id."""
    name: str | None = None
    """Model name that the API reports in its responses. If unset, it is the value of --model."""
    state: str | None = None
    """Path of a .pth file from state tuning, whose initial RWKV state is loaded into the model."""
    tokenizer: str | None = None
    """Tokenizer for a language model that has none: world, bytes, a path or a hub id."""
    template: Literal["chat", "bot"] | None = None
    """Chat format of a language model: User: and Assistant: turns (chat), or the User✿…✿ turns of
    newer G1 models (bot). If unset, it is the model's own."""
    trust_remote_code: bool = False
    """Whether a Hugging Face model may run the code in its repository."""
    device: str = "auto"
    """Device to run the model on, such as cpu, cuda or cuda:1. auto uses a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """Data type of the weights. auto is the precision that the model was trained or released in on
    a GPU, and float32 on a CPU. Recurrent states and rewards stay in float32."""
    max_body_bytes: int | None = ranged(None, 1)
    """Maximum size of a request's body, in bytes. A larger request gets HTTP 413. If unset, it is
    1 MiB, or 32 MiB for a model that takes images."""
    max_tokens: int = ranged(32_768, 1)
    """Maximum number of tokens in one request, counting its input and all that it may generate. A
    larger request is refused."""
    max_queue: int = ranged(2048, 1)
    """Maximum number of requests in progress at once. Further requests get HTTP 429."""
    generation: EngineOptions = field(default_factory=EngineOptions)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(ListenOptions, LoadOptions, ReadOptions):
    """Serve a web page on which people label which of two replies is better.

    The database of answers can be used as training data. If the command is interrupted, run it
    again to resume.
    """

    main_options: ClassVar = ("to", "policy", "host", "port")

    data: list[str]
    """Data to label: prompts with several replies each, as the generate command writes them. With
    --policy, only prompts are needed."""
    to: str
    """SQLite file (.db) in which the labellers' answers are stored."""
    policy: str | None = None
    """Language model that generates the replies to label. If unset, the data's replies are used."""
    samples: int = ranged(2, 2)
    """Number of replies that --policy generates for each prompt."""
    prompts: int = ranged(256, 1)
    """Number of prompts, from the start of the data, for which --policy generates replies."""
    sampling: InferenceSamplingOptions = field(default_factory=InferenceSamplingOptions)
    reward_model: list[str] = field(default_factory=list)
    """Reward model ensemble for active learning: one model with several heads, or several models.
    The pairs on which its members disagree most are shown first. If unset, the order is random."""
    pairs_per_prompt: int = ranged(1, 1)
    """Maximum number of reply pairs to label per prompt. Every prompt's first pair is shown before
    any prompt's second."""
    repeat_fraction: float = ranged(0.1, 0, 1)
    """Fraction of the pairs that every labeller is shown, to measure agreement between them."""
    seed: int = ranged(0, 0)
    """Random seed for sampling the replies and ordering the pairs."""


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """Find wrong labels in preference data: audit --data FILE --to OUT [options of rm].

    If the command is interrupted, run it again to resume.
    """

    data: list[str] = field(default_factory=list)
    """Preference data whose labels are judged. If unset, it is data.train."""
    to: str
    """JSON Lines file to write the rows to, the most suspect first, each with audit_probability."""
    folds: int = ranged(5, 2)
    """Number of folds. For each, a reward model is trained on the other folds."""


@dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """Say whether a run fits on a GPU: plan METHOD --size 7.2B [options of METHOD].

    It needs no GPU, downloads nothing and reads no data.
    """

    size: str | None = None
    """Size of a released RWKV-7 model: 0.1B, 0.4B, 1.5B, 2.9B, 7.2B or 13.3B. If unset, the size is
    that of model.base, which is read from the file if it is local, and else from its name."""
    memory: float = ranged(24.0, 0, exclusive=True)
    """Memory of one GPU, in GiB."""
    json: bool = False
    """Whether to print the plan as one JSON object."""

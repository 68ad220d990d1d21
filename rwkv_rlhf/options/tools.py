"""The options of the commands that do not train."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rwkv_rlhf.options.policy import SamplingOptions
from rwkv_rlhf.options.ranges import ranged


@dataclass(kw_only=True)
class ScoreOptions:
    """Score responses with a reward model."""

    command: ClassVar[str] = "score"

    model: str
    """A reward model's folder or hub id."""
    prompt: str = ""
    """The prompt."""
    response: list[str] = field(default_factory=list)
    """A response to it. Repeat the flag for each."""
    data: str | None = None
    """Score a file instead: pairs, or a response column."""
    normalize: bool = False
    """Shift and scale to mean 0 and deviation 1 on the model's validation data."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on."""
    json: bool = False
    """Print one JSON object for each record."""


@dataclass(kw_only=True)
class ChatSamplingOptions(SamplingOptions):
    """How replies are sampled."""

    temperature: float = ranged(0.7, 0)
    """0 always takes the likeliest token."""
    top_p: float = ranged(1.0, 0, 1, exclusive=True)
    """Sample among the fewest tokens that have this much probability."""
    top_k: int | None = ranged(None, 1)
    """Sample among this many of the likeliest tokens."""


@dataclass(kw_only=True)
class ChatOptions:
    """Talk to a language model."""

    command: ClassVar[str] = "chat"

    model: str
    """A file, a folder or a hub id."""
    tokenizer: str | None = None
    """For a model that comes with none."""
    system: str = ""
    """A system message."""
    sampling: ChatSamplingOptions = field(default_factory=ChatSamplingOptions)
    seed: int | None = ranged(None, 0)
    """Unset: other replies each time."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 and so on."""


@dataclass(kw_only=True)
class ExportOptions:
    """Write a language model for other tools."""

    command: ClassVar[str] = "export"

    model: str
    """A file, a folder or a hub id."""
    to: str
    """The .pth file to write."""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The number format. The halves round the weights."""
    overwrite: bool = False
    """Replace an earlier export."""


@dataclass(kw_only=True)
class DoctorOptions:
    """Show versions, devices and compilers, and check the kernels."""

    command: ClassVar[str] = "doctor"

    json: bool = False
    """Print one JSON object."""

"""The options of generation."""

from dataclasses import dataclass, field

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.validation import ranged

MAX_PROMPT_TOKENS = 131_072


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How replies are sampled."""

    max_new_tokens: int = ranged(256, 1)
    """The longest reply, its stop included."""
    temperature: float = ranged(0.7, 0, exclusive=True)
    """Holds for the sampler, the policy and the reference model alike."""
    stop: list[str] = field(default_factory=list)
    """Texts that end a reply, beside the start of the user's next turn."""
    stop_tokens: list[int] = field(default_factory=list)
    """Token ids that end a reply, beside the end token."""
    thinking: bool | None = None
    """Have the model reason before it answers, or not. Unset: as the model was trained."""

    def check_stops(self, vocab_size: int) -> None:
        """Raises UserError for one that cannot work with a model of that vocabulary."""
        if not all(self.stop):
            raise UserError("sampling.stop cannot hold an empty text.")
        if any("\ud800" <= character <= "\udfff" for stop in self.stop for character in stop):
            raise UserError("sampling.stop holds half a character.")
        if not all(0 <= token < vocab_size for token in self.stop_tokens):
            raise UserError(f"sampling.stop_tokens must be ids below {vocab_size:,}.")


@dataclass(frozen=True, kw_only=True)
class InferenceSamplingOptions(SamplingOptions):
    """How replies are sampled."""

    temperature: float = ranged(0.7, 0)
    """0 always takes the likeliest token."""
    top_p: float = ranged(1.0, 0, 1, exclusive=True)
    """Sample among the fewest tokens that have this much probability."""
    top_k: int | None = ranged(None, 1)
    """Sample among this many of the likeliest tokens."""
    presence_penalty: float = ranged(0.0, 0)
    """Subtracted from the logit of a token that the reply has already."""
    frequency_penalty: float = ranged(0.0, 0)
    """Subtracted from it for each time that the reply has it."""
    penalty_decay: float = ranged(0.996, 0, 1, exclusive=True)
    """Those times count for this much less with each new token."""

    @property
    def has_penalties(self) -> bool:
        """Whether a reply's tokens must be counted."""
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def is_unbiased(self) -> bool:
        """Whether tokens are drawn from the model's distribution at the temperature."""
        return self.temperature > 0 and self.top_p == 1 and not (self.top_k or self.has_penalties)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Step-level beam search."""

    model: str | None = None
    """A process reward model, which chooses among the steps. Unset: there is no search."""
    beams: int = ranged(4, 1)
    """Replies to a prompt that are kept after each step. The best of them are written."""
    candidates: int = ranged(4, 1)
    """Next steps that are sampled for each of those."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The generation engine. These change its speed and memory, and replies only by rounding."""

    slots: int | None = ranged(None, 1)
    """Replies that are decoded at a time. Unset: 64 on a CPU, and up to 256 on a GPU."""
    cuda_graphs: bool = True
    """On a GPU, compile RWKV's decoding step and replay it as a CUDA graph."""


@dataclass(frozen=True, kw_only=True)
class RolloutEngineOptions(EngineOptions):
    """The generation engine. These change its speed and memory, and replies only by rounding."""

    copy_weights: bool | None = None
    """Generate from a gathered or cast copy of the weights. Unset: if it fits a quarter GPU."""

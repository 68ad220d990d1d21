"""The options of generation."""

from dataclasses import dataclass, field

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.validation import ranged

MAX_PROMPT_TOKENS = 131_072
REPLY_TOKENS, THINKING_REPLY_TOKENS = 256, 4096  # the defaults of `max_new_tokens`


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """How replies are sampled."""

    max_new_tokens: int | None = ranged(None, 1)
    """Maximum number of tokens to generate for a reply, including its end token or stop string. If
    unset, it is 256, or 4,096 with thinking on."""
    temperature: float = ranged(0.7, 0, exclusive=True)
    """Sampling temperature. In training, the log-probabilities of the policy and of the reference
    model are computed at this temperature too."""
    stop: list[str] = field(default_factory=list)
    """Stop strings that end a reply. The start of the next user turn also ends it."""
    stop_tokens: list[int] = field(default_factory=list)
    """Token ids that end a reply, in addition to the end-of-sequence token."""
    thinking: bool | None = None
    """Whether the model is prompted to reason in a <think> block before it answers (true), or to
    answer directly (false). If unset, the setting that the model was trained with is used."""

    def token_limit(self, model_thinks: bool | None = None) -> int:
        """Returns `max_new_tokens` or its default. `model_thinks` counts if `thinking` is unset."""
        thinks = model_thinks if self.thinking is None else self.thinking
        return self.max_new_tokens or (THINKING_REPLY_TOKENS if thinks else REPLY_TOKENS)

    def check_stops(self, vocab_size: int) -> None:
        """Raises UserError for an empty or malformed stop string, or an unknown stop token."""
        if not all(self.stop):
            raise UserError("sampling.stop cannot hold an empty text.")
        if any("\ud800" <= character <= "\udfff" for stop in self.stop for character in stop):
            raise UserError("sampling.stop holds half a character (a lone surrogate).")
        if not all(0 <= token < vocab_size for token in self.stop_tokens):
            raise UserError(f"sampling.stop_tokens must be ids below {vocab_size:,}.")


@dataclass(frozen=True, kw_only=True)
class InferenceSamplingOptions(SamplingOptions):
    """How replies are sampled."""

    temperature: float = ranged(0.7, 0)
    """Sampling temperature. Higher values give more random replies, and 0 is greedy decoding."""
    top_p: float = ranged(1.0, 0, 1, exclusive=True)
    """Nucleus sampling: only the smallest set of most likely tokens whose probabilities add up to
    top_p is sampled from. 1 keeps all tokens."""
    top_k: int | None = ranged(None, 1)
    """Number of most likely tokens to sample from. If unset, there is no top-k filtering."""
    presence_penalty: float = ranged(0.0, -2)
    """Penalty subtracted once from the logit of every token that is already in the reply."""
    frequency_penalty: float = ranged(0.0, -2)
    """Penalty subtracted from a token's logit for each time that it is already in the reply."""
    penalty_decay: float = ranged(0.996, 0, 1, exclusive=True)
    """Factor by which the token counts of sampling.frequency_penalty are multiplied after each new
    token, so that older occurrences are penalised less. 1 means no decay."""

    @property
    def has_penalties(self) -> bool:
        """Returns whether a presence or frequency penalty is set, which needs token counts."""
        return bool(self.presence_penalty or self.frequency_penalty)

    @property
    def is_unbiased(self) -> bool:
        """Returns whether sampling uses only a temperature, with no filter, penalty or argmax."""
        return self.temperature > 0 and self.top_p == 1 and not (self.top_k or self.has_penalties)


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """Beam search over reasoning steps, guided by a process reward model."""

    model: str | None = None
    """Process reward model that scores the candidate steps of a beam search over reasoning steps.
    If unset, replies are sampled without search."""
    beams: int = ranged(4, 1)
    """Beam width: the number of partial replies kept per prompt after each reasoning step. The best
    of the finished replies are written to the output."""
    candidates: int = ranged(4, 1)
    """Number of candidate next steps that are sampled for each beam."""


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The generation engine. Its options affect speed and memory, and replies only by rounding."""

    slots: int | None = ranged(None, 1)
    """Maximum number of replies that are decoded at once (the decoding batch size). If unset, it is
    64 on a CPU, and up to 256 on a GPU, depending on its memory."""
    cuda_graphs: bool = True
    """Whether to compile RWKV's decoding step and replay it as a CUDA graph, on a GPU."""


@dataclass(frozen=True, kw_only=True)
class RolloutEngineOptions(EngineOptions):
    """The generation engine. Its options affect speed and memory, and replies only by rounding."""

    copy_weights: bool | None = None
    """Whether to generate from a copy of the policy's weights that is gathered from all shards and
    cast to the compute type once per iteration. This is faster, but takes more memory. If unset,
    the copy is made unless it needs over a quarter of the GPU's memory."""

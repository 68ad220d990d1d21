"""The requests that the generation engine takes, and the replies that it returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.models import State
from rwkv_rlhf.packing import Images
from rwkv_rlhf.text.image_marks import images_by_digest
from rwkv_rlhf.text.messages import Text, Turns


@dataclass(frozen=True, eq=False)
class Prefix:
    """The model's state and last hidden vector after it has read a text.

    It is never modified, so any number of sequences can continue from it.
    """

    state: State
    hidden: Tensor  # [width], from which the next token is predicted


class PausedSequence(NamedTuple):
    """A sequence saved at the end of a reply, which a later request can continue.

    It is valid only until the weights change.
    """

    prefix: Prefix
    unread: tuple[int, ...]  # the reply's last tokens, if decoding had run past a stop string
    sampled: tuple[int, ...]  # all tokens sampled so far, for the random stream and the penalties


@dataclass
class Score:
    """The rewards that the reward sources gave one reply. NaN means that a source gave none."""

    total: float  # the weighted sum, which is NaN only if no source gave a reward
    by_source: list[float] = field(default_factory=list)  # each source's unweighted reward
    extras: dict[str, Any] = field(default_factory=dict)  # what a function passed to `log_extra`
    # The parts of `total` that single steps have earned, each with the index of its last token.
    step_rewards: list[tuple[int, float]] = field(default_factory=list)
    monitors: dict[str, float] = field(default_factory=dict)  # by name; not part of `total`


@dataclass
class Reply:
    """One sampled completion."""

    text: str = ""
    """The reply's text, without the stop token or stop string."""
    token_ids: list[int] = field(default_factory=list)
    """The reply's token ids, including those of the stop token or stop string."""
    log_probs: list[float] = field(default_factory=list)
    """Each sampled token's log-probability at the sampling temperature (1 if greedy).

    Top-p, top-k and the penalties are not applied to these values.
    """
    finish_reason: Literal["stop", "length"] | None = None
    """Why the reply ended: at a stop, or at a length limit. It is None during generation."""
    score: Score | None = field(default=None, repr=False)
    """The reward, once a reward source or a beam search has scored the reply."""

    @property
    def stopped(self) -> bool:
        """Whether the reply ended at a stop, and was not cut off by a length limit."""
        return self.finish_reason == "stop"


@dataclass
class Episode(Reply):
    """A reply of several turns, in which the model calls tools or talks to an environment.

    `text` is the model's last turn. `token_ids` holds every token after the prompt, including the
    output of tools and the environment. `log_probs` covers only the tokens that the model sampled.
    """

    loss_mask: list[bool] = field(default_factory=list)
    """For each token, whether the model sampled it."""
    turns: Turns = ()
    transcript: list[str] = field(default_factory=list)  # the turns as readable text
    prompt: Text = ""  # with any text from the environment's `reset`
    prompt_tokens: Sequence[int] = ()
    tool_calls: int = 0
    tool_errors: int = 0
    reward: float | None = None  # the sum of the environment's rewards
    environment: Any = field(default=None, repr=False, compare=False)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """All messages after the prompt, including tool results, as JSON-style dicts."""
        return [turn.as_json() for turn in self.turns]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}  # it stays in the process that ran it


@dataclass(eq=False)
class Request:
    """A prompt's tokens, and one seed for each reply to sample. The engine fills in `replies`."""

    tokens: Sequence[int] = ()
    seeds: Sequence[Sequence[int]] = ()
    prompt: Text = ""  # the prompt as text or messages, which decides how replies are decoded
    after: PausedSequence | None = None  # a paused sequence that `tokens` continue
    max_new_tokens: int | None = None  # overrides the sampling option
    pause: bool = False  # whether to keep each sequence in `paused`
    columns: Mapping[str, Any] | None = None  # the prompt's row, for rewards and environments
    replies: list[Reply] = field(default_factory=list)
    paused: dict[int, PausedSequence] = field(init=False, default_factory=dict)  # by reply

    def __post_init__(self) -> None:
        self.replies = self.replies or [Reply() for _ in self.seeds]

    @property
    def record(self) -> Record:
        """The prompt and the columns of its row, without the replies."""
        return Record(self.prompt, (), columns=self.columns)

    @property
    def texts(self) -> list[str]:
        """The text of each reply. For an episode, that is the model's last turn."""
        return [reply.text for reply in self.replies]

    @property
    def scores(self) -> list[Score]:
        """The score of each reply. It is empty until the replies have been scored."""
        return [reply.score for reply in self.replies if reply.score]

    @property
    def images(self) -> Images:
        """The prompt's images, keyed by digest."""
        return images_by_digest(self.prompt)


def total_scores(requests: Sequence[Request]) -> Tensor:
    """Returns the replies' rewards as [prompts, samples], with NaN where there is none."""
    totals = [[x.score.total if x.score else math.nan for x in each.replies] for each in requests]
    return torch.tensor(totals)


def sample_seeds(prompt_seed: Sequence[int], samples: int) -> list[tuple[int, ...]]:
    """Derives one seed for each of a prompt's `samples` replies from the prompt's seed."""
    return [(*prompt_seed, sample) for sample in range(samples)]

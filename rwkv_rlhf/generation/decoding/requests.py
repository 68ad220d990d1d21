"""What the engine is asked for, and what it gives back."""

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
    """All that the model knows of one text. It is never changed, so any number may fork from it."""

    state: State
    hidden: Tensor  # [width], from which the next token is predicted


class PausedSequence(NamedTuple):
    """A sequence at the end of a reply. It holds for as long as the weights stay as they are."""

    prefix: Prefix
    unread: tuple[int, ...]  # the reply's last tokens, if decoding had run past a stop string
    sampled: tuple[int, ...]  # in all its replies, for the random stream and the penalties


@dataclass
class Score:
    """What the reward sources gave one reply. NaN means that a source had no opinion."""

    total: float  # the weighted sum, which is NaN only if no source had an opinion
    by_source: list[float] = field(default_factory=list)  # before the weights
    extras: dict[str, Any] = field(default_factory=dict)  # what a function passed to `log_extra`
    # The parts of `total` that single steps have earned, each with the index of its last token.
    step_rewards: list[tuple[int, float]] = field(default_factory=list)


@dataclass
class Reply:
    """One sampled completion."""

    text: str = ""
    """Without the stop."""
    token_ids: list[int] = field(default_factory=list)
    """With the stop."""
    log_probs: list[float] = field(default_factory=list)
    """Of each token at the temperature (1 if greedy), before top-p, top-k and penalties."""
    finish_reason: Literal["stop", "length"] | None = None
    """None while it is being written."""
    score: Score | None = field(default=None, repr=False)
    """The reward, once a reward source or a beam search has scored the reply."""

    @property
    def stopped(self) -> bool:
        """Whether it ended by itself."""
        return self.finish_reason == "stop"


@dataclass
class Episode(Reply):
    """A reply of several turns.

    `text` is the model's last. `token_ids` are all that follow the prompt, with what tools and the
    environment said, and `log_probs` are of those that the model sampled.
    """

    loss_mask: list[bool] = field(default_factory=list)
    """For each token, whether the model sampled it."""
    turns: Turns = ()
    transcript: list[str] = field(default_factory=list)  # the same, for a person to read
    prompt: Text = ""  # with any text from the environment's `reset`
    prompt_tokens: Sequence[int] = ()
    tool_calls: int = 0
    tool_errors: int = 0
    reward: float | None = None  # the environment's
    environment: Any = field(default=None, repr=False, compare=False)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """All that follow the prompt."""
        return [turn.as_json() for turn in self.turns]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}  # it stays in the process that ran it


@dataclass(eq=False)
class Request:
    """Tokens to read, and a reply to them for each seed. The engine fills in the replies."""

    tokens: Sequence[int] = ()
    seeds: Sequence[Sequence[int]] = ()
    prompt: Text = ""  # as text, which says whether a reply is a turn, and how it opens
    after: PausedSequence | None = None  # what the tokens follow
    max_new_tokens: int | None = None  # in place of the options'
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
        """Those that the tokens may stand for."""
        return images_by_digest(self.prompt)


def total_scores(requests: Sequence[Request]) -> Tensor:
    """Returns the replies' rewards as [prompts, samples], with NaN where there is none."""
    totals = [[x.score.total if x.score else math.nan for x in each.replies] for each in requests]
    return torch.tensor(totals)


def sample_seeds(prompt_seed: Sequence[int], samples: int) -> list[tuple[int, ...]]:
    """A seed for each reply to one prompt."""
    return [(*prompt_seed, sample) for sample in range(samples)]

"""Scores replies while they are written, with a process reward model that reads each step once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode, step_span
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.prefill import Prefiller
from rwkv_rlhf.generation.decoding.requests import Prefix
from rwkv_rlhf.generation.decoding.state_pool import build_state_pool
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.text import Text
from rwkv_rlhf.text.image_marks import images_by_digest
from rwkv_rlhf.text.messages import without_prefill


@dataclass(frozen=True, eq=False)
class ScoredSteps:
    """A prompt and the reasoning steps scored so far, with the reward model's state after them.

    It is never modified, so any number of next steps can continue from it.
    """

    prompt: Text
    prefix: Prefix
    steps: tuple[str, ...] = ()
    probabilities: tuple[float, ...] = ()
    score: float = 0.0


class StepScorer:
    """Scores reasoning steps incrementally with a process reward model that is on its device."""

    def __init__(self, model: RewardModel) -> None:
        self.model, self.chat_format = model, model.rwkv.chat_format
        self.prefiller = Prefiller(build_state_pool(model.rwkv, 0), None, model.hidden_states)

    @torch.no_grad()
    def start(self, prompts: Sequence[Text]) -> list[ScoredSteps]:
        """Runs the prompts through the reward model, and returns a state with no steps for each."""
        records = [Record(without_prefill(prompt), ("",)) for prompt in prompts]
        texts = [encode(record, self.chat_format, for_reward=True).prompt for record in records]
        prefixes = self.prefiller.extend([None] * len(texts), texts, images_by_digest(*prompts))
        return [ScoredSteps(x.prompt, prefix) for x, prefix in zip(records, prefixes, strict=True)]

    def advance(
        self, starts: Sequence[ScoredSteps], steps: Sequence[Sequence[str]]
    ) -> list[ScoredSteps]:
        """Scores each reply's new steps, and returns the updated states.

        `steps[i]` lists all of a reply's steps, and must begin with the steps that `starts[i]` has
        already scored.
        """
        read = list(starts)
        while behind := [at for at, own in enumerate(read) if len(own.steps) < len(steps[at])]:
            added = self._add(
                [read[at] for at in behind], [steps[at][len(read[at].steps)] for at in behind]
            )
            for at, own in zip(behind, added, strict=True):
                read[at] = own
        return read

    @torch.no_grad()
    def _add(self, starts: Sequence[ScoredSteps], steps: Sequence[str]) -> list[ScoredSteps]:
        chat_format, readout = self.chat_format, self.model.readout
        texts = [
            step_span(chat_format, step, not start.steps, chat_format.shows_roles(start.prompt))
            for start, step in zip(starts, steps, strict=True)
        ]
        prefixes = self.prefiller.extend([start.prefix for start in starts], texts)
        outputs = self.model.pred_reward(torch.stack([prefix.hidden for prefix in prefixes]))
        if not (predictions := readout.predict(outputs).cpu()).isfinite().all():
            raise UserError("The outputs of search.model are not finite. Try --dtype float32.")
        added = []
        for start, step, prefix, new in zip(starts, steps, prefixes, predictions, strict=True):
            probabilities = (*start.probabilities, float(new))
            score = float(readout.rewards(torch.tensor(probabilities)[:, None])[-1])
            added.append(
                ScoredSteps(start.prompt, prefix, (*start.steps, step), probabilities, score)
            )
        return added


def open_step_model(source: str, trust_remote_code: bool) -> RewardModel:
    """Loads a process reward model with memory-mapped weights.

    It raises UserError if `source` is another kind of reward model.
    """
    model = RewardModel.load_mmap(source, trust_remote_code=trust_remote_code)
    if not model.reads_steps:
        raise UserError(
            f"search.model must be a process reward model, and {source} learned from "
            f"{model.readout.objective}. To score whole replies, name it in reward.model."
        )
    return model

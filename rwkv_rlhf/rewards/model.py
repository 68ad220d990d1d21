"""Uses reward models trained by `rwkv-rlhf rm` as a reward source, alone or as an ensemble."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.models.reward.model import NO_STATISTICS, RewardModel
from rwkv_rlhf.objectives.preference import reduce_ensemble
from rwkv_rlhf.rewards.source import CallContext, RewardSource, StepRewards
from rwkv_rlhf.storage.locate import folder_name
from rwkv_rlhf.text import Tokenizer
from rwkv_rlhf.text.steps import find_step_ends, split_steps


class ModelReward(RewardSource):
    """Scores replies with one `RewardModel`, or with an ensemble of several models or heads.

    Each head of each model is one ensemble member, and `kind` says how the members are combined.
    With several models the scores are always normalised, so that they are comparable.
    """

    def __init__(
        self, sources: Sequence[str], normalize: bool, kind: str = "mean", trusted: bool = False
    ) -> None:
        self.name, self.kind = " and ".join(sources), kind
        self.short_name = folder_name(sources[0]) if len(sources) == 1 else "ensemble"
        self.normalize = normalize or len(sources) > 1
        self.models: list[RewardModel] = [
            RewardModel.load_mmap(source, trust_remote_code=trusted) for source in sources
        ]
        self.size = sum(model.args.heads for model in self.models)
        self.chat_formats = [model.rwkv.chat_format for model in self.models]
        for source, model in zip(sources, self.models, strict=True):
            if self.normalize and not model.has_statistics:
                console.info(f"Warning: {source} {NO_STATISTICS}", "yellow")

    def __call__(self, requests: Sequence[Request], context: CallContext) -> list[float]:
        records = [as_record(request) for request in requests]
        predictions = [model.predict(records) for model in self.models]
        if self.size == 1 and self.models[0].reads_steps and context.tokenizer:
            context.step_rewards = self._step_rewards(requests, predictions[0], context.tokenizer)
        return reduce_ensemble(self.rewards_from(predictions), self.kind).tolist()

    def score_heads(self, records: Sequence[Record], show_progress: bool = False) -> Tensor:
        """Returns every ensemble member's reward for every response: [responses, members]."""
        return self.rewards_from([model.predict(records, show_progress) for model in self.models])

    def rewards_from(self, predictions: Sequence[Sequence[Tensor]]) -> Tensor:
        """Converts each model's `predict` output into rewards of shape [responses, members]."""
        pairs = zip(self.models, predictions, strict=True)
        return torch.cat(
            [x.rewards_from(own, self.normalize and x.has_statistics) for x, own in pairs], -1
        )

    def to(self, device: torch.device, dtype: torch.dtype | str, **options: Any) -> None:
        for model in self.models:
            place_frozen(model, device, dtype, **options)

    def _step_rewards(
        self, requests: Sequence[Request], predictions: Sequence[Tensor], tokenizer: Tokenizer
    ) -> list[StepRewards]:
        """Splits each reply's process reward into (token index, reward) pairs, one per step.

        A step's reward is the change in score that it causes, so the steps sum to the final score.
        """
        (model,), rewards = self.models, []
        replies = [reply for request in requests for reply in request.replies]
        responses = [response for request in requests for response in as_record(request).responses]
        for reply, response, own in zip(replies, responses, predictions, strict=True):
            scores = model.readout.rewards(own)[:, 0]
            scores = (scores - model.offset) / model.scale if self.normalize else scores
            changes = scores.diff(prepend=torch.zeros(1)).tolist()
            steps = split_steps(response, model.rwkv.chat_format.step_separator)
            ends = find_step_ends(steps, tokenizer.decode_each(reply.token_ids))
            rewards.append([(at, x) for at, x in zip(ends, changes, strict=True) if at is not None])
        return rewards

"""One of our reward models, or an ensemble of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.replies import as_record
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward.model import NO_STATISTICS, RewardModel
from rwkv_rlhf.objectives.preference import reduce_ensemble
from rwkv_rlhf.rewards.source import CallContext, RewardSource, StepRewards, folder_name
from rwkv_rlhf.text import Tokenizer
from rwkv_rlhf.text.steps import find_step_ends, split_steps


class ModelReward(RewardSource):
    """Several models are always normalised, or their scores could not be compared."""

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
        """[responses, members]"""
        return self.rewards_from([model.predict(records, show_progress) for model in self.models])

    def rewards_from(self, predictions: Sequence[Sequence[Tensor]]) -> Tensor:
        """[responses, members], from what each model predicts."""
        pairs = zip(self.models, predictions, strict=True)
        return torch.cat(
            [x.rewards_from(own, self.normalize and x.has_statistics) for x, own in pairs], -1
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        for model in self.models:
            materialize(model, device, dtype)

    def _step_rewards(
        self, requests: Sequence[Request], predictions: Sequence[Tensor], tokenizer: Tokenizer
    ) -> list[StepRewards]:
        """Each step earns the change that it makes to the score, so the steps add up to that."""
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

"""One of our reward models."""

from collections.abc import Sequence

import torch

from rwkv_rlhf.backbone.parameters import owned
from rwkv_rlhf.data.schemas import Record
from rwkv_rlhf.rewards.source import Source
from rwkv_rlhf.tasks.reward_model import RewardModel
from rwkv_rlhf.tasks.rollout import Group


class ModelReward(Source):
    def __init__(self, source: str, normalize: bool) -> None:
        self.name, self.normalize = source, normalize
        self.model = RewardModel.mapped(source)
        self.codec = self.model.rwkv.text

    def __call__(self, groups: Sequence[Group]) -> list[float]:
        records = [Record(group.record.prompt, tuple(group.texts)) for group in groups]
        return torch.cat(self.model.score_records(records, self.normalize)).tolist()

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        owned(self.model, device, dtype)

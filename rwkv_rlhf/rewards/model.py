"""One of our reward models, or an ensemble of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rwkv_rlhf.data.record import Record
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.models.reward_model import RewardModel
from rwkv_rlhf.objectives.preference import reduce_ensemble
from rwkv_rlhf.rewards.group import Group
from rwkv_rlhf.rewards.source import CallContext, RewardSource, folder_name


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

    def __call__(self, groups: Sequence[Group], context: CallContext) -> list[float]:
        records = [group.as_record() for group in groups]
        return reduce_ensemble(self.score_heads(records), self.kind).tolist()

    def score_heads(self, records: Sequence[Record], show_progress: bool = False) -> Tensor:
        """[responses, members]"""
        return torch.cat(
            [model.score_heads(records, self.normalize, show_progress) for model in self.models], -1
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> None:
        for model in self.models:
            materialize(model, device, dtype)

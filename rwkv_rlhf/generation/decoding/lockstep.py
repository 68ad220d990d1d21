"""Generation from sharded weights, which every rank must gather equally often."""

import torch

from rwkv_rlhf.distributed.collectives import any_rank
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.packing import pack_rows


class Lockstep:
    """All ranks call the head and then the blocks, again and again, until none has work left."""

    def __init__(self, model: Backbone) -> None:
        self.model = model

    def begin(self) -> None:
        """FSDP2 takes the first module that is called for the root."""
        self._call_blocks()

    def before_step(self) -> None:
        """A decoding step calls both."""
        any_rank(True, self.model.device)

    def before_prefill(self) -> None:
        """A prefill calls only the blocks."""
        self.before_step()
        self._call_head()

    def wait_for_other_ranks(self) -> None:
        """Keeps their pace."""
        while any_rank(False, self.model.device):
            self._call_head()
            self._call_blocks()

    def _call_head(self) -> None:
        head, width = self.model.head, self.model.architecture.width
        head(torch.zeros(1, width, dtype=head.weight.dtype, device=self.model.device))

    def _call_blocks(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.int64, device=self.model.device)
        self.model.hidden_states(pack_rows(token))

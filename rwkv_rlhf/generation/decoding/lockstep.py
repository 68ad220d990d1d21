"""Keeps ranks in step when generating from sharded weights, which all must gather together."""

import torch

from rwkv_rlhf.distributed.collectives import any_rank
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.packing import pack_rows


class Lockstep:
    """Makes all ranks call a sharded model's modules in the same order during generation.

    Each round calls the head and then the blocks. A rank fills in with dummy calls until no rank
    has work left.
    """

    def __init__(self, model: Backbone) -> None:
        self.model = model

    def begin(self) -> None:
        """Calls the blocks once, because FSDP2 takes the first module called to be the root."""
        self._call_blocks()

    def before_step(self) -> None:
        """Tells the other ranks that this one has work, before a decoding step."""
        any_rank(True, self.model.device)

    def before_prefill(self) -> None:
        """Starts a round with a dummy call to the head, since a prefill calls only the blocks."""
        self.before_step()
        self._call_head()

    def wait_for_other_ranks(self) -> None:
        """Makes dummy calls to the model until every other rank has finished generating."""
        while any_rank(False, self.model.device):
            self._call_head()
            self._call_blocks()

    def _call_head(self) -> None:
        head, width = self.model.head, self.model.architecture.width
        head(torch.zeros(1, width, dtype=head.weight.dtype, device=self.model.device))

    def _call_blocks(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.int64, device=self.model.device)
        self.model.hidden_states(pack_rows(token))

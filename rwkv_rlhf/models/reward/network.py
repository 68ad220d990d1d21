"""The network of a reward model: a backbone, three learned embeddings and a scalar head."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.models import Backbone, State
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.chunks import Rows, run_in_chunks
from rwkv_rlhf.models.heads import ScalarHead
from rwkv_rlhf.models.reward import own_trainer
from rwkv_rlhf.models.reward.masks import spans_from_masks
from rwkv_rlhf.models.reward.readouts import Readout, StepReadout
from rwkv_rlhf.packing import NO_IMAGES, Images, PackedBatch, Span, pack
from rwkv_rlhf.support.arguments import checked

READS_STEPS = "A process reward model reads steps. Give it text: use score_steps."


class RewardBatch(NamedTuple):
    """A packed batch, and the token positions at which the reward model reads a reward."""

    batch: PackedBatch
    positions: Tensor


class _OnePass(NamedTuple):
    """Asks `forward`, which sharding hooks need to see, for raw outputs and the final state."""

    batch: PackedBatch
    state: State | None
    positions: Tensor
    before_head: bool


class RewardNetwork(LightningModule):
    """The part of `RewardModel` that works on token ids, and that a Lightning Trainer can train."""

    def __init__(self, args: object, rwkv: Backbone, readout: Readout) -> None:
        super().__init__()
        given = args if isinstance(args, Mapping) else vars(args)
        self.args = own_trainer.as_reward_config(given)
        rwkv.activation_checkpointing |= bool(given.get("grad_cp"))
        self.rwkv, self.readout = rwkv, readout

        width, like = rwkv.architecture.width, rwkv.emb.weight
        self.prompt_embed = nn.Parameter(like.new_zeros(width))
        self.response_embed = nn.Parameter(like.new_zeros(width))
        self.padding_embed = nn.Parameter(like.new_zeros(width), self.args.padding == "embed")
        outputs = self.readout.count_outputs(self.args.heads)
        self.pred_reward = ScalarHead(width, outputs).to(like.device)
        rwkv.head.requires_grad_(False)

    @checked
    def forward(
        self,
        x: Tensor | RewardBatch | _OnePass,
        mask: Tensor | None = None,
        prompt_mask: Tensor | None = None,
        prompt_lengths: Tensor | Sequence[int] | None = None,
    ) -> Any:
        """Returns a reward for each row of token ids, mapping [batch, time] to [batch].

        `mask` is true for real tokens. An integer `prompt_mask` is 0 for the prompt, 1 for the
        response and 2 for padding; a boolean one is true for the prompt. `prompt_lengths` counts
        each prompt's real tokens. With neither argument, every token is part of the response.
        """
        if isinstance(x, Tensor):
            x = self.pack([[row] for row in self._spans(x, mask, prompt_mask, prompt_lengths)])
        if self.reads_steps and isinstance(x, RewardBatch):
            raise UserError(READS_STEPS)
        hidden, final = self.hidden_states(x.batch, x.state if isinstance(x, _OnePass) else None)
        if isinstance(x, _OnePass) and x.before_head:
            return hidden[x.positions], final
        outputs = self.pred_reward(hidden[x.positions])
        return (outputs, final) if isinstance(x, _OnePass) else self.readout.mean_reward(outputs)

    def head_outputs(
        self,
        batch: PackedBatch,
        positions: Tensor,
        chunking: Chunking | None = None,
        count_tokens: Callable[[int], object] = int,
        before_head: bool = False,
    ) -> Tensor:
        """Returns the head's outputs at the positions, and cuts a large batch into chunks.

        `count_tokens` is told the size of each pass, for a progress bar. With `before_head`, the
        result is the head's inputs.
        """

        def run_pass(chunk: PackedBatch, state: State | None, at: Tensor, _: Rows) -> Any:
            outputs, final = self(_OnePass(chunk, state, at, before_head))
            count_tokens(len(chunk.tokens))
            return (outputs,), final

        return run_in_chunks(self.rwkv, run_pass, batch, positions, chunking)[0]

    def hidden_states(self, batch: PackedBatch, state: State | None = None) -> tuple[Tensor, State]:
        """Runs the backbone, adding each token's prompt, response or padding embedding."""
        kinds = torch.stack([self.prompt_embed, self.response_embed, self.padding_embed])
        return self.rwkv.hidden_states(batch, state, F.embedding(batch.kinds, kinds))

    @checked
    def train_forward(
        self, x_p: Tensor, x_a: Tensor, m_p: Tensor | None, m_a: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the rewards of the preferred rows `x_p` and of the alternate rows `x_a`.

        `m_p` and `m_a` are their `prompt_mask`s. A pair's shared prefix is computed only once.
        """
        if len(x_p) != len(x_a):
            raise UserError(f"There are {len(x_p)} preferred rows and {len(x_a)} alternate ones.")
        pairs = zip(self._spans(x_p, None, m_p), self._spans(x_a, None, m_a), strict=True)
        rewards = self(self.pack(list(pairs)))
        return rewards[0::2], rewards[1::2]

    @property
    def reads_steps(self) -> bool:
        """Whether this is a process reward model, which scores each step of a response."""
        return isinstance(self.readout, StepReadout)

    def pack(self, groups: Sequence[Sequence[Span]], images: Images = NO_IMAGES) -> RewardBatch:
        """Packs groups of sequences into a batch that gives one reward per sequence, in order."""
        batch = pack([sequence for group in groups for sequence in group], images)
        return RewardBatch(batch := batch.to(self.rwkv.device), batch.ends)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Returns the pairwise loss of a batch `(x_p, x_a, m_p, m_a)`, for your own Trainer."""
        return own_trainer.logged_loss(self, self.args, "train", *self.train_forward(*batch))

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int = 0) -> Tensor:
        """Logs `val/loss` and `val/accuracy` for a batch of pairs, for your own Trainer."""
        return own_trainer.logged_loss(self, self.args, "val", *self.train_forward(*batch))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Returns AdamW and its schedule as `args` describes them, for your own Trainer."""
        return own_trainer.configure_optimizers(self, self.args)

    def _spans(
        self,
        x: Tensor,
        mask: Tensor | None,
        prompt_mask: Tensor | None,
        prompt_lengths: Tensor | Sequence[int] | None = None,
    ) -> list[Span]:
        keep_padding = self.args.padding == "embed"
        rows = spans_from_masks(x, mask, prompt_mask, prompt_lengths, keep_padding)
        self.rwkv.check_tokens(torch.from_numpy(np.concatenate(rows)[None, :, 0]))
        return rows

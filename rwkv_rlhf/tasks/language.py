"""What the tasks that train a language model share."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.packing import PackedBatch, TokenKind, pack
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.task import Plan, Task


class TokenLogProbs(NamedTuple):
    """A row for each response token of a batch, in the order of the responses."""

    log_probs: Tensor
    entropy: Tensor
    hidden: Tensor  # from which the token was predicted


def compute_log_probs(
    model: Backbone, batch: PackedBatch, temperature: Tensor | float = 1.0, entropy: bool = False
) -> TokenLogProbs:
    loss_mask = batch.kinds == TokenKind.RESPONSE
    hidden = model.hidden_states(batch)[0].index_select(0, batch.previous[loss_mask])
    # The head is linear, so its input can be divided in place of its far larger output.
    log_probs, entropies = model.head(hidden / temperature, batch.tokens[loss_mask], entropy)
    return TokenLogProbs(log_probs, entropies, hidden)


def response_tokens(example: Example) -> int:
    return sum(int((each[:, 1] == TokenKind.RESPONSE).sum()) for each in example.responses)


class LanguageTask(Task):
    model: Backbone

    def __init__(self, plan: Plan, model: Backbone) -> None:
        super().__init__(plan)
        self.model = model

    def pack(self, examples: Sequence[Example]) -> PackedBatch:
        return pack([each.fork() for each in examples]).to(self.model.device)

    def write(self, folder: Path, weights: Weights) -> None:
        self.model.write(folder, weights)

    def read(self, folder: Path) -> Backbone:
        return load_backbone_mmap(folder, trust_remote_code=True)  # any such code has run already

    def probe(self, model: Backbone) -> Tensor:
        batch = self.pack([self.specimen]).to(model.device)
        logits: Tensor = model.head(model.hidden_states(batch)[0][batch.last])
        return logits

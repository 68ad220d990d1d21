"""DPO and its kin. The reference is the model before its first step, so it needs no copy."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.distributed.sharding import all_reduce_sum
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.objectives.dpo import implicit_reward, preference_loss
from rwkv_rlhf.objectives.pairs import Pairs
from rwkv_rlhf.options.policy import DPOOptions
from rwkv_rlhf.packing import TokenKind
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.tasks.language import LanguageTask, compute_log_probs
from rwkv_rlhf.tasks.ranks import any_rank
from rwkv_rlhf.tasks.task import Plan, SupervisedTask


class DPOTask(LanguageTask, SupervisedTask):
    headline = ("train/loss", "train/accuracy", "val/accuracy")
    merit = ("val/loss", -1)

    def __init__(self, plan: Plan, model: Backbone, options: DPOOptions, cache: Path) -> None:
        """`cache` is the file for the reference's log-probabilities."""
        super().__init__(plan, model)
        self.kind, self.cache, simple = options.loss, cache, options.loss == "simpo"
        self.beta = options.beta or (2.0 if simple else 0.1)
        self.margin = float(simple) if options.margin is None else options.margin
        self.reference: dict[str, Tensor] = {}  # of each part: [examples, most responses]

    def begin(self) -> None:
        if self.kind not in ("dpo", "ipo"):
            return
        if not any_rank(not self.cache.exists(), self.device):
            self.reference = load_file(self.cache)
            return
        console.info("Computing the reference's log-probabilities, once.")
        data = self.plan.data
        self.reference = {"train": self._sweep(data.train), "val": self._sweep(data.val)}
        if self.local_rank == 0:
            atomic.write_shared(self.cache, lambda path: save_file(self.reference, path))

    def measure(self, examples: Sequence[Example], indices: Sequence[int]) -> dict[str, Tensor]:
        log_probs, lengths = self._log_probs(examples)
        reference = torch.zeros_like(log_probs)
        if table := self.reference:
            rows = zip(
                table["train" if self.training else "val"][list(indices)], examples, strict=True
            )
            reference = torch.cat([row[: len(each.responses)] for row, each in rows]).to(log_probs)
        rewards = implicit_reward(self.kind, log_probs, reference, lengths)
        pairs = Pairs(examples, self.margin, rewards.device)

        def loss(winner: Tensor, loser: Tensor) -> Tensor:
            lead, sft_loss = rewards[winner] - rewards[loser], -(log_probs / lengths)[winner]
            return preference_loss(self.kind, lead, sft_loss, self.beta, pairs.margin)

        losses = loss(pairs.worse, pairs.better).lerp(
            loss(pairs.better, pairs.worse), pairs.probability
        )
        levels = {
            "chosen_log_prob": log_probs[pairs.better],
            "rejected_log_prob": log_probs[pairs.worse],
        }
        return {"loss": pairs.means(losses), **pairs.judge(rewards), **levels}

    def _log_probs(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Of each response, and its count of tokens."""
        counts = [
            int((x[:, 1] == TokenKind.RESPONSE).sum()) for each in examples for x in each.responses
        ]
        tokens = compute_log_probs(self.model, self.pack(examples)).log_probs
        return torch.stack([each.sum() for each in tokens.split(counts)]), tokens.new_tensor(counts)

    def _sweep(self, examples: Sequence[Example]) -> Tensor:
        widest = max((len(each.responses) for each in examples), default=1)
        table = torch.zeros(len(examples), widest, device=self.device)
        for indices in self.plan.order.sequential_batches(len(examples)):
            for share in self.shares(examples, indices):
                own = [examples[index] for index in share.indices]
                rows = self._log_probs(own)[0].split([len(each.responses) for each in own])
                for index, row in zip(share.indices, rows, strict=True) if share.counts else ():
                    table[index, : len(row)] = row
        return all_reduce_sum(table).cpu()

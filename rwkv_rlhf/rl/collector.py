"""Builds a `Rollout` from scored replies, by computing their log-probabilities and values.

Each rank computes a share of the replies, and every rank receives the whole result.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.batches import BatchPlan, MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.generation.decoding.requests import Request, total_scores
from rwkv_rlhf.generation.replies import as_example
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import TokenLogProbs, compute_log_probs, pack_examples
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.rl.rollout import Rollout, build_loss_mask, scatter_tokens


@dataclass(frozen=True)
class RolloutCollector:
    """Computes the policy's, reference model's and critic's outputs for sampled replies."""

    run_policy: Callable[[PackedBatch], TokenLogProbs]
    temperature: float
    reference: Callable[[], AbstractContextManager[Backbone]] | None  # yields the reference model
    batch_plan: BatchPlan
    rank: int
    device: torch.device

    @torch.no_grad()
    def collect(self, groups: Sequence[Request], runs_policy: bool = True) -> Rollout:
        """Builds a `Rollout` from groups of replies. All ranks must pass the same groups.

        Without `runs_policy`, its log-probabilities and entropies are 0 until `fill_in` is called.
        """
        examples = [as_example(each) for each in groups]
        replies = [each.replies for each in groups]
        loss_mask = build_loss_mask(examples)
        sampled = [value for own in replies for reply in own for value in reply.log_probs]
        return Rollout(
            examples=examples,
            stopped=torch.tensor([[reply.stopped for reply in own] for own in replies]),
            lengths=torch.tensor([[len(reply.token_ids) for reply in own] for own in replies]),
            scores=total_scores(groups),
            loss_mask=loss_mask,
            sampler_log_probs=scatter_tokens(torch.tensor(sampled), loss_mask),
            step_rewards=_scatter_step_rewards(groups, loss_mask),
            **self._compute_per_token(examples, loss_mask, runs_policy),
        )

    def fill_in(self, rollout: Rollout, passes: Sequence[tuple[MicroBatch, TokenLogProbs]]) -> None:
        """Writes the results of all ranks' training passes into the rollout's tables."""
        results = [(microbatch, found._asdict()) for microbatch, found in passes]
        tables = self._as_tables(results, rollout.loss_mask)
        rollout.log_probs.copy_(tables["log_probs"])
        rollout.entropy.copy_(tables["entropy"])

    def _compute_per_token(
        self, examples: list[Example], loss_mask: Tensor, runs_policy: bool
    ) -> dict[str, Tensor]:
        """Computes log-probabilities, entropies and values, each as [prompts, samples, time].

        The sampler's log-probabilities are not reused: they are rounded differently, so the
        probability ratio would not start at 1.
        """
        tokens, results = [example.num_tokens for example in examples], []
        for microbatch in self.batch_plan.split_microbatches(range(len(tokens)), tokens, self.rank):
            if runs_policy or self.reference:
                batch = pack_examples([examples[x] for x in microbatch.indices], self.device)
                computed = self.run_policy(batch)._asdict() if runs_policy else {}
                computed["ref_log_probs"] = self._reference_log_probs(batch)
                results.append((microbatch, computed))
        unknown = {name: torch.zeros(loss_mask.shape) for name in ("log_probs", "entropy")}
        return unknown | self._as_tables(results, loss_mask)

    def _as_tables(
        self, results: Sequence[tuple[MicroBatch, dict[str, Tensor | None]]], loss_mask: Tensor
    ) -> dict[str, Tensor]:
        """Joins the micro-batches' results of all ranks, each as [prompts, samples, time]."""
        tables: dict[str, Tensor] = defaultdict(lambda: torch.zeros(loss_mask.shape))
        for microbatch, computed in results:
            prompts = microbatch.indices
            for name, flat in computed.items():
                if flat is not None:
                    own = scatter_tokens(flat, loss_mask[prompts])
                    tables[name][prompts] += own * microbatch.loss_weight
        return {name: all_reduce_sum(table.to(self.device)).cpu() for name, table in tables.items()}

    def _reference_log_probs(self, batch: PackedBatch) -> Tensor | None:
        if self.reference is None:
            return None
        with self.reference() as model:
            return compute_log_probs(model, batch, self.temperature).log_probs


def _scatter_step_rewards(groups: Sequence[Request], loss_mask: Tensor) -> Tensor | None:
    if not any(score.step_rewards for group in groups for score in group.scores):
        return None
    table = np.zeros(loss_mask.shape, np.float32)
    for prompt, group in enumerate(groups):
        for sample, response in enumerate(as_example(group).responses):
            # An episode's response may begin with its own question.
            first = len(response) - len(group.replies[sample].token_ids)
            for index, reward in group.scores[sample].step_rewards:
                table[prompt, sample, first + index] += reward
    return torch.from_numpy(table).where(loss_mask, 0)

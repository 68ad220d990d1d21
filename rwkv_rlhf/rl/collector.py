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

from rwkv_rlhf.data.tokenized.batches import BatchPlan
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.distributed.collectives import all_reduce_sum
from rwkv_rlhf.generation.decoding.requests import Request, total_scores
from rwkv_rlhf.generation.replies import as_example
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.rl.rollout import Rollout, build_loss_mask, scatter_tokens


@dataclass(frozen=True)
class RolloutCollector:
    """Computes the policy's, reference model's and critic's outputs for sampled replies."""

    policy: Backbone
    temperature: float
    reference: Callable[[], AbstractContextManager[Backbone]] | None  # yields the reference model
    # Computes the critic's values from a batch and the policy's `TokenLogProbs.hidden_states`.
    compute_values: Callable[[PackedBatch, Tensor], Tensor | None]
    batch_plan: BatchPlan
    rank: int
    device: torch.device

    @torch.no_grad()
    def collect(self, groups: Sequence[Request]) -> Rollout:
        """Builds a `Rollout` from groups of replies. All ranks must pass the same groups."""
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
            **self._compute_per_token(examples, loss_mask),
        )

    def _compute_per_token(self, examples: list[Example], loss_mask: Tensor) -> dict[str, Tensor]:
        """Computes log-probabilities, entropies and values, each as [prompts, samples, time].

        The sampler's log-probabilities are not reused: they are rounded differently, so the
        probability ratio would not start at 1.
        """
        tables: dict[str, Tensor] = defaultdict(lambda: torch.zeros(loss_mask.shape))
        tokens = [example.num_tokens for example in examples]
        for microbatch in self.batch_plan.split_microbatches(range(len(tokens)), tokens, self.rank):
            prompts = microbatch.indices
            batch = pack_examples([examples[index] for index in prompts], self.device)
            current = compute_log_probs(self.policy, batch, self.temperature, entropy=True)
            computed = {
                "log_probs": current.log_probs,
                "ref_log_probs": self._reference_log_probs(batch),
                "entropy": current.entropy,
                "values": self.compute_values(batch, current.hidden_states),
            }
            for name, flat in computed.items():
                if flat is not None:
                    tables[name][prompts] += (
                        scatter_tokens(flat, loss_mask[prompts]) * microbatch.loss_weight
                    )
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

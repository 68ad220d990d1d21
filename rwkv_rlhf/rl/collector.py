"""Collects a `Rollout`: generates replies, scores them, and computes their log-probabilities.

Each rank does its part of the work, and all end with the whole.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.schedule import BatchSchedule
from rwkv_rlhf.distributed.collectives import all_gather_object, all_reduce_sum
from rwkv_rlhf.engine.metrics import MeanMetrics
from rwkv_rlhf.errors import RewardError
from rwkv_rlhf.generation import Request
from rwkv_rlhf.generation.requests import sample_seeds
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.packing import PackedBatch, TokenKind, span
from rwkv_rlhf.rewards import WeightedReward
from rwkv_rlhf.rewards.source import Group
from rwkv_rlhf.rl.rollout import Rollout, build_loss_mask, scatter_tokens


@dataclass(frozen=True)
class RolloutCollector:
    """Of one run."""

    policy: Backbone
    generate: Callable[[Sequence[Request]], None]  # fills in their replies, on all ranks together
    temperature: float
    reference_model: Backbone | None  # None for the policy with its adapter turned off
    reward: WeightedReward
    # From a batch and the policy's hidden states, as `TokenLogProbs` has them.
    compute_values: Callable[[PackedBatch, Tensor], Tensor | None]
    samples_per_prompt: int
    batch_schedule: BatchSchedule
    rank: int
    device: torch.device

    @torch.no_grad()
    def collect(
        self,
        prompts: Sequence[Example],
        seeds: Sequence[Sequence[int]],
        timings: MeanMetrics | None = None,
        with_scores: bool = True,
    ) -> Rollout:
        """A prompt's replies follow from its seed. All ranks must pass the same arguments."""
        timings = timings or MeanMetrics()
        with timings.time("time/sample"):
            groups = self._generate(prompts, seeds)
        stopped = torch.tensor([[reply.stopped for reply in group.replies] for group in groups])
        with timings.time("time/score"):
            scores = self._score(groups) if with_scores else {"score": torch.zeros(stopped.shape)}
        examples = [
            prompt._replace(
                responses=tuple(
                    span(reply.token_ids, TokenKind.RESPONSE) for reply in group.replies
                )
            )
            for prompt, group in zip(prompts, groups, strict=True)
        ]
        loss_mask = build_loss_mask(examples)
        with timings.time("time/measure"):
            per_token = self._compute_per_token(examples, loss_mask)
        sampled = [
            value for group in groups for reply in group.replies for value in reply.log_probs
        ]
        return Rollout(
            examples=examples,
            completion_groups=groups,
            stopped=stopped,
            scores=scores.pop("score"),
            scores_by_source=scores,
            loss_mask=loss_mask,
            sampler_log_probs=scatter_tokens(torch.tensor(sampled), loss_mask),
            **per_token,
        )

    def _local_indices(self, count: int) -> range:
        return range(self.rank, count, self.batch_schedule.world_size)

    def _generate(self, prompts: Sequence[Example], seeds: Sequence[Sequence[int]]) -> list[Group]:
        records = [prompt.record for prompt in prompts if prompt.record]
        requests = [
            Request(
                prompts[index].prompt[:, 0].tolist(),
                sample_seeds(seeds[index], self.samples_per_prompt),
                records[index].prompt,
            )
            for index in self._local_indices(len(prompts))
        ]
        self.generate(requests)
        by_rank = all_gather_object([request.replies for request in requests])
        return [
            Group(record, by_rank[index % len(by_rank)][index // len(by_rank)])
            for index, record in enumerate(records)
        ]

    def _score(self, groups: Sequence[Group]) -> dict[str, Tensor]:
        local = [groups[index] for index in self._local_indices(len(groups))]
        local_result: dict[str, list[float]] | str
        try:
            with torch.autocast(self.device.type, enabled=False):
                local_result = self.reward(local) if local else {}
        except RewardError as error:  # the other ranks must hear of it, or they would wait
            local_result = str(error)
        scores: dict[str, Tensor] = defaultdict(
            lambda: torch.zeros(len(groups), self.samples_per_prompt)
        )
        for rank, result in enumerate(all_gather_object(local_result)):
            if isinstance(result, str):
                raise RewardError(result)
            for name, values in result.items():
                rows = torch.tensor(values).view(-1, self.samples_per_prompt)
                scores[name][rank :: self.batch_schedule.world_size] = rows
        return dict(scores)

    def _compute_per_token(self, examples: list[Example], loss_mask: Tensor) -> dict[str, Tensor]:
        """The sampler's log-probabilities round differently, so the ratio would not start at 1."""
        policy, temperature = self.policy, self.temperature
        tables: dict[str, Tensor] = defaultdict(lambda: torch.zeros(loss_mask.shape))
        tokens = [example.num_tokens for example in examples]
        for microbatch in self.batch_schedule.split_microbatches(
            range(len(tokens)), tokens, self.rank
        ):
            prompts = microbatch.indices
            batch = pack_examples([examples[index] for index in prompts], self.device)
            current = compute_log_probs(policy, batch, temperature, entropy=True)
            with policy.adapter.reference_mode() if policy.adapter else nullcontext():
                reference = compute_log_probs(self.reference_model or policy, batch, temperature)
            computed = {
                "log_probs": current.log_probs,
                "ref_log_probs": reference.log_probs,
                "entropy": current.entropy,
                "values": self.compute_values(batch, current.hidden_states),
            }
            for name, flat in computed.items():
                if flat is not None:
                    tables[name][prompts] += (
                        scatter_tokens(flat, loss_mask[prompts]) * microbatch.loss_weight
                    )
        return {name: all_reduce_sum(table.to(self.device)).cpu() for name, table in tables.items()}

"""What the methods that learn from their own replies share. One step is one iteration:

    collect a rollout -> compute advantages -> several optimizer updates

Prompts, samples and minibatches follow from the seed and the iteration's number, so a resumed run
needs no random state, and the number of ranks changes nothing but rounding.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rwkv_rlhf.data.examples import Example, Truncation
from rwkv_rlhf.data.kinds import PROMPT_ONLY
from rwkv_rlhf.data.schedule import MicroBatch
from rwkv_rlhf.engine.metrics import MeanMetrics, Metrics
from rwkv_rlhf.engine.module import MonitoredMetric, RunContext, TrainingModule
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation import Request
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import clone_sharing_weights
from rwkv_rlhf.options.online import OnlineRunOptions
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.rewards import WeightedReward
from rwkv_rlhf.rl.collector import RolloutCollector
from rwkv_rlhf.rl.guards import CollapseDetector, check_kl
from rwkv_rlhf.rl.rollout import Rollout
from rwkv_rlhf.rl.rollout_engine import RolloutEngine
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.text.messages import content

_LOGGED_SAMPLES = 4
_REWARD_SECONDS_AFTER_SIGNAL = 10  # SLURM kills a job 30 seconds after it
_TRAINING, _VALIDATION, _MINIBATCHES = range(3)  # keep the random streams apart


class AdvantageEstimates(NamedTuple):
    """Each is [prompts, samples, time]."""

    advantages: Tensor
    returns: Tensor | None = None  # the targets of a critic


class Minibatch(NamedTuple):
    """All ranks' prompts for one optimizer update, as indices into the rollout."""

    prompt_indices: list[int]
    epoch: int  # of updates on this rollout


class OnlineModule(TrainingModule):
    """A method says how scores become advantages, and how those become a loss."""

    options: OnlineRunOptions
    dataset_kind = PROMPT_ONLY
    monitor = MonitoredMetric("val/score", "max")
    progress_bar_metrics = ("train/score", "train/kl", "train/reply_length")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "train/score": "Score at the end",
        "val/score": "Score on held-out prompts",
        "train/kl": "KL from the start, nats a reply",
        "train/reply_length": "Reply length, tokens",
        "train/stop_rate": "Fraction of replies that stop",
    }
    custom_loss_arguments = ("log_probs", "old_log_probs", "ref_log_probs", "advantages")
    needs_reference_model = True

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        options, prompts = self.options, context.batch_schedule.global_batch_size
        if options.minibatches > prompts:
            raise UserError(
                f"An iteration has {prompts} prompts, too few for "
                f"{context.method_name}.minibatches ({options.minibatches}). Raise data.batch_size."
            )
        options.sampling.check_stops(backbone.architecture.vocab_size)
        self.reward = WeightedReward(
            options.reward, context.data.columns, options.model.trust_remote_code
        )
        # With an adapter, the policy with that turned off is the reference model.
        self.reference = (
            None if backbone.adapter else clone_sharing_weights(backbone).requires_grad_(False)
        )
        local_prompts = -(-prompts // context.batch_schedule.world_size)
        replies = local_prompts * options.algorithm_options.samples
        self.engine = RolloutEngine(backbone, options.generation, context.trainer_setup, replies)
        self.collapse_detector = CollapseDetector()
        self._weights_within_max_kl: Weights | None = None

    # What a method defines

    @abstractmethod
    def compute_advantages(self, rollout: Rollout, scores: Tensor) -> AdvantageEstimates:
        """`scores`, [prompts, samples], are the rollout's less the penalty for not stopping."""

    @abstractmethod
    def compute_loss(
        self,
        rollout: Rollout,
        estimates: AdvantageEstimates,
        minibatch: Minibatch,
        microbatch: MicroBatch,
    ) -> Tensor:
        """The micro-batch's part of the minibatch's loss, as a scalar."""

    def compute_values(self, batch: PackedBatch, hidden_states: Tensor) -> Tensor | None:
        """[reply tokens]: a critic's value of the state before each. None without a critic."""
        return None

    def example_token_counts(self, rollout: Rollout, minibatch: Minibatch) -> list[int]:
        """How many tokens each of the minibatch's prompts brings to its micro-batch."""
        return [rollout.examples[index].num_tokens for index in minibatch.prompt_indices]

    # What a method uses

    def add_microbatch_metrics(self, microbatch: MicroBatch, **metrics: Tensor) -> None:
        """They are logged as `train/NAME`, each the mean of its elements."""
        if not microbatch.is_padding:
            for name, values in metrics.items():
                self.train_metrics.add(f"train/{name}", values)

    # TrainingModule's hooks

    @classmethod
    def truncation(cls, options: OnlineRunOptions) -> Truncation:
        return Truncation(options.data.max_length - options.sampling.max_new_tokens)

    def step_indices(self, step: int) -> list[int]:
        return self.context.batch_schedule.full_step_indices(step, len(self.context.data.train))

    def max_example_tokens(self, example: Example) -> int:
        return (
            example.num_tokens
            + self.options.algorithm_options.samples * self.options.sampling.max_new_tokens
        )

    def place_reward_models(self) -> None:
        self.reward.to(self.device, self.context.trainer_setup.weight_dtype)

    def generation_bytes(self) -> int:
        return self.engine.count_bytes()

    def on_stop_signal(self) -> None:
        # The signal may have killed a function's workers too, for which it would wait for ever.
        self.reward.shorten_timeouts(_REWARD_SECONDS_AFTER_SIGNAL)

    def run_step(self, indices: list[int]) -> None:
        rollout = self._collect_training_rollout(indices)
        check_kl(rollout, self.options.algorithm_options.max_kl)
        with self.train_metrics.time("time/other"):
            self._copy_weights_within_max_kl()
            _add_rollout_metrics(rollout, "train", self.train_metrics)
            self.samples_to_log = _first_samples(rollout)
            self.collapse_detector.warn_if_collapsed(rollout, self.completed_steps + 1)
            penalized = rollout.scores - self.options.algorithm_options.no_stop_penalty
            estimates = self.compute_advantages(
                rollout, rollout.scores.where(rollout.stopped, penalized)
            )

        def closure(minibatch: Minibatch, microbatch: MicroBatch) -> Tensor:
            return (
                self.compute_loss(rollout, estimates, minibatch, microbatch)
                * microbatch.loss_weight
            )

        with self.train_metrics.time("time/update"):
            for minibatch in self._minibatches(len(indices)):
                tokens = self.example_token_counts(rollout, minibatch)
                microbatches = self.split_microbatches(minibatch.prompt_indices, tokens)
                self.update_weights(
                    [partial(closure, minibatch, microbatch) for microbatch in microbatches]
                )

    def validate_batch(self, indices: list[int]) -> None:
        prompts = [self.context.data.val[index] for index in indices]
        seeds = [(self.options.seed, _VALIDATION, index) for index in indices]
        _add_rollout_metrics(self._collector.collect(prompts, seeds), "val", self.val_metrics)

    def check_final_model(self) -> None:
        # No iteration has looked at what the last one made.
        rollout = self._collect_training_rollout(
            self.step_indices(self.completed_steps), with_scores=False
        )
        check_kl(rollout, self.options.algorithm_options.max_kl)

    def last_good_weights(self) -> Weights | None:
        if self._weights_within_max_kl is None:
            return None
        return self.gather_weights() | self._weights_within_max_kl

    def training_state(self) -> dict[str, Any]:
        return super().training_state() | {"first_entropy": self.collapse_detector.initial_entropy}

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        super().load_training_state(state)
        self.collapse_detector.initial_entropy = state["first_entropy"]

    def summary_table(self, history: Sequence[Metrics]) -> list[tuple[str, float]]:
        scores = [
            ("Score at the start", row["train/score"]) for row in history if "train/score" in row
        ]
        return scores[:1] + super().summary_table(history)

    @cached_property
    def _collector(self) -> RolloutCollector:
        return RolloutCollector(
            policy=self.backbone,
            generate=self._generate,
            temperature=self.options.sampling.temperature,
            reference_model=self.reference,
            reward=self.reward,
            compute_values=self.compute_values,
            samples_per_prompt=self.options.algorithm_options.samples,
            batch_schedule=self.context.batch_schedule,
            rank=self.global_rank,
            device=self.device,
        )

    def _generate(self, requests: Sequence[Request]) -> None:
        self.weight_updater.release_gathered_weights()
        self.throughput.count_generation(*self.engine.generate(requests, self.options.sampling))

    def _collect_training_rollout(self, indices: list[int], with_scores: bool = True) -> Rollout:
        prompts = [self.context.data.train[index] for index in indices]
        seeds = [
            (self.options.seed, _TRAINING, self.completed_steps, place)
            for place in range(len(prompts))
        ]
        return self._collector.collect(prompts, seeds, self.train_metrics, with_scores)

    def _minibatches(self, prompts: int) -> Iterator[Minibatch]:
        for epoch in range(self.options.algorithm_options.epochs):
            rng = np.random.default_rng(
                [self.options.seed, _MINIBATCHES, self.completed_steps, epoch]
            )
            for part in np.array_split(rng.permutation(prompts), self.options.minibatches):
                yield Minibatch(part.tolist(), epoch)

    def _copy_weights_within_max_kl(self) -> None:
        copies = self._weights_within_max_kl = self._weights_within_max_kl or {}
        for name, tensor in self.gather_trainable_weights().items():
            copies[name] = copies[name].copy_(tensor) if name in copies else tensor.clone()


def _add_rollout_metrics(rollout: Rollout, stage: str, means: MeanMetrics) -> None:
    mask = rollout.loss_mask
    metrics = {
        "score": rollout.scores,
        **rollout.scores_by_source,
        "kl": rollout.kl,
        "entropy": rollout.entropy[mask],
        "reply_length": mask.sum(-1),
        "stop_rate": rollout.stopped,
        "sampler_gap": (rollout.sampler_log_probs - rollout.log_probs)[mask].abs(),
    }
    for name, values in metrics.items():
        means.add(f"{stage}/{name}", values)


def _first_samples(rollout: Rollout) -> list[dict[str, Any]]:
    return [
        {
            "prompt": content(group.record.prompt),
            "reply": group.texts[0],
            "score": float(rollout.scores[index, 0]),
            "kl": float(rollout.kl[index, 0]),
            "stopped": group.replies[0].stopped,
        }
        for index, group in enumerate(rollout.completion_groups[:_LOGGED_SAMPLES])
    ]

"""The base class of PPO and GRPO, which learn from a reward. Each iteration runs:

sample and score -> a `Rollout` -> advantages -> the policy's loss
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import count, tee
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.distributed.sharding import full_state_dict
from rwkv_rlhf.generation.decoding.requests import Request
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import TokenLogProbs, compute_log_probs
from rwkv_rlhf.models.reference_model import as_reference, clone_for_reference
from rwkv_rlhf.objectives import policy_gradient, ppo
from rwkv_rlhf.options.online import PolicyGradientRunOptions
from rwkv_rlhf.options.reward_sources import ENVIRONMENT
from rwkv_rlhf.packing import PackedBatch
from rwkv_rlhf.rewards.source import TrainerState
from rwkv_rlhf.rewards.weighted import WeightedReward
from rwkv_rlhf.rl import reply_metrics
from rwkv_rlhf.rl.collector import RolloutCollector
from rwkv_rlhf.rl.guards import CollapseDetector, FlatRewardDetector, check_kl
from rwkv_rlhf.rl.module import Minibatch, OnlineModule, Stream
from rwkv_rlhf.rl.monitors import RewardMonitors
from rwkv_rlhf.rl.rollout import AdvantageEstimates, Rollout, TokenInputs
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.storage.weights import LazyWeights, Weights, getters
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.setup.memory import MAX_LAST_GOOD_BYTES, count_trainable
from rwkv_rlhf.training.updaters import Hook

_REWARD_SECONDS_AFTER_SIGNAL = 10  # SLURM kills a job 30 seconds after SIGTERM


class PolicyGradientModule(OnlineModule):
    """The base class of PPO and GRPO, which samples and scores replies and updates the policy.

    A subclass defines how scores become advantages, and how advantages become a loss.
    """

    options: PolicyGradientRunOptions
    monitor = MonitoredMetric("val/objective", "max")
    progress_bar_metrics = ("train/score", "train/kl", "train/reply_length", "val/score")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "score": "Score",
        "objective": "Score after the penalties",
        "kl": "KL from start, nats per reply",
        "reply_length": "Reply length, tokens",
        "stop_rate": "Fraction of replies that stop",
        "tool_calls": "Tool calls per reply",
        "tool_errors": "Calls that fail",
    }
    custom_loss_arguments = ("log_probs", "old_log_probs", "ref_log_probs", "advantages")

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        options = self.options
        self.reward = WeightedReward(
            options.reward.trained(),
            context.data.columns,
            options.model.trust_remote_code,
            self.toolset,
            with_environment=ENVIRONMENT not in options.reward.monitor,
        )
        splits = (context.data.train, context.data.val)
        self.reward.check_records(lambda: (x.record for split in splits for x in split if x.record))
        scores = reply_metrics.score_metric_names(self.reward.names, options.needs_reference_model)
        self.val_metric_names = ["objective", *scores, *self.val_metric_names, "logged/*"]
        self.monitors, self._all_rewards = None, [self.reward]
        if options.reward.monitor:
            settings = [
                self.reward.identity(),
                asdict(options.sampling),
                options.algorithm_options.samples,
            ]
            self.monitors = RewardMonitors(options.reward, context, self.toolset, settings)
            self._all_rewards.append(self.monitors.reward)
            self.val_metric_names += [f"monitor/{name}" for name in self.monitors.reward.names]
        self.reference = clone_for_reference(backbone) if options.needs_reference_model else None
        self.collapse_detector = CollapseDetector()
        self._flat_reward_detector = FlatRewardDetector(context.total_steps)
        self._weights_within_max_kl: Weights | None = None
        # Whether the update's own forward pass also gives the old log-probabilities. A method that
        # sets this calls `take_as_old` in its loss.
        self.has_one_pass = False
        self._first_passes: list[tuple[MicroBatch, TokenLogProbs]] = []

    # Hooks that subclasses implement

    @abstractmethod
    def compute_advantages(self, rollout: Rollout, scores: Tensor) -> AdvantageEstimates:
        """Computes per-token advantages, and returns if there is a critic, for a rollout.

        `scores` is [prompts, samples], and holds the rollout's scores minus the length penalties.
        """

    @abstractmethod
    def compute_loss(
        self, rollout: Rollout, inputs: TokenInputs, minibatch: Minibatch, microbatch: MicroBatch
    ) -> Tensor:
        """Returns the micro-batch's share of the minibatch's loss, as a scalar."""

    def choose_groups(
        self, groups: list[Request], sample_more: Callable[[], list[Request]]
    ) -> list[Request]:
        """Returns the groups of replies to train on, which must be as many as in `groups`.

        An override can replace groups: each call of `sample_more` samples and scores a new batch.
        """
        return groups

    def run_policy(self, batch: PackedBatch) -> TokenLogProbs:
        """Returns each reply token's log-probability and entropy, and any critic's value."""
        return compute_log_probs(self.model, batch, self.options.sampling.temperature, entropy=True)

    def example_token_counts(self, rollout: Rollout, minibatch: Minibatch) -> list[int]:
        """Returns the number of tokens that each prompt and its replies add to a micro-batch."""
        return [rollout.examples[index].num_tokens for index in minibatch.prompt_indices]

    # Helpers for subclasses

    def take_as_old(
        self, current: TokenLogProbs, inputs: TokenInputs, microbatch: MicroBatch
    ) -> TokenInputs:
        """Returns `inputs` with the current log-probabilities as the old ones, and records them."""
        old = TokenLogProbs(current.log_probs.detach(), current.entropy.detach())
        self._first_passes.append((microbatch, old))
        return inputs._replace(old_log_probs=old.log_probs)

    def compute_policy_loss(self, log_probs: Tensor, inputs: TokenInputs) -> ppo.ClippedLoss:
        """Returns each token's policy loss, and whether its probability ratio was clipped.

        The user's custom loss, if there is one, replaces the built-in loss.
        """
        losses, clipped = policy_gradient.token_losses(
            log_probs,
            inputs.old_log_probs,
            inputs.sampler_log_probs,
            inputs.advantages,
            inputs.reply_lengths,
            self.options.algorithm_options,
        )
        if self.custom_loss:
            assert inputs.ref_log_probs is not None
            losses = self.custom_loss(
                log_probs=log_probs,
                old_log_probs=inputs.old_log_probs,
                ref_log_probs=inputs.ref_log_probs,
                advantages=inputs.advantages,
            )
        return ppo.ClippedLoss(losses, clipped)

    def reduce_losses(self, losses: Tensor, entropy: Tensor, inputs: TokenInputs) -> Tensor:
        """Reduces per-token losses to the micro-batch's share of the loss, as a scalar.

        Any entropy bonus is subtracted. `losses` and `entropy` have shape [tokens].
        """
        loss = (losses * inputs.loss_weights).sum()
        if coefficient := self.options.algorithm_options.entropy_coef:
            loss = loss - coefficient * (entropy * inputs.mean_weights).sum()
        return loss

    # TrainingModule's hooks

    def prepare_models(self) -> None:
        super().prepare_models()
        # Without this copy, a run that passes its KL limit falls back on its last checkpoint.
        size = count_trainable(self.model) * self.context.trainer_setup.weight_dtype.itemsize
        self._keeps_weights = self.options.keeps_last_good_weights and size <= MAX_LAST_GOOD_BYTES

    def place_frozen_models(self) -> Sequence[nn.Module]:
        for reward in self._all_rewards:
            reward.to(self.device, self.context.trainer_setup.compute_dtype)
        sources = (source for reward in self._all_rewards for source in reward.sources)
        return [model for source in sources for model in source.models]

    def on_stop_signal(self) -> None:
        # The signal may also have killed a reward function's workers, so do not wait for ever.
        for reward in self._all_rewards:
            reward.shorten_timeouts(_REWARD_SECONDS_AFTER_SIGNAL)

    def run_step(self, indices: list[int]) -> None:
        groups = self._sample_and_choose(indices)
        with self.train_metrics.time("time/measure"):
            rollout = self.collector.collect(groups, runs_policy=not self.has_one_pass)
        inspect = partial(self._inspect, groups, rollout)
        if not self.has_one_pass:
            inspect()
        with self.train_metrics.time("time/other"):
            self._flat_reward_detector.warn_if_flat(rollout.scores)
            estimates = self.compute_advantages(rollout, self._penalized_scores(rollout))
        with self.train_metrics.time("time/update"):
            for minibatch in self.minibatches(len(groups)):
                self._update(rollout, estimates, minibatch, inspect if self.has_one_pass else None)

    def validate_batch(self, indices: list[int]) -> None:
        groups = self.sample_for_validation(indices, partial(self._score, "val"))
        reply_metrics.add_score_metrics(groups, self.reward.names, "val", self.val_metrics)
        if self.monitors:
            self.monitors.record(indices, groups, self.val_metrics)
        rollout = self.collector.collect(groups)
        reply_metrics.add_rollout_metrics(rollout, "val", self.val_metrics)
        # An adaptive coefficient would make the values of two steps incomparable.
        penalty = self.options.algorithm_options.kl_coef * rollout.kl
        objective = self._penalized_scores(rollout) - penalty
        self.val_metrics.add("val/objective", objective[~objective.isnan()])

    def compute_val_metrics(self) -> Metrics:
        if self.monitors:
            self.monitors.detector.finish_validation(self.completed_steps)
        return super().compute_val_metrics()

    def monitor_settings(self) -> list[Any]:
        options = self.options.algorithm_options
        penalties = [options.kl_coef, options.no_stop_penalty, options.overlong_buffer]
        settings = [self.reward.identity(), penalties, asdict(self.options.sampling)]
        if self.monitors and "monitor/" in (self.options.checkpoint.monitor or ""):
            settings.append(self.monitors.identity)
        return settings

    def closing_warnings(self, history: Sequence[Metrics]) -> list[str]:
        warnings = super().closing_warnings(history)
        scores = [row["val/score"] for row in history if "val/score" in row]
        if scores and scores[-1] < scores[0]:
            warnings.append(
                f"the validation score fell from {scores[0]:.3f} to {scores[-1]:.3f}, so the final "
                "model may be worse than the earlier one."
            )
        return warnings + (self.monitors.detector.warnings if self.monitors else [])

    def check_final_model(self) -> None:
        self.check_finite()
        if max_kl := self.options.algorithm_options.kl_limit:  # the last update is still unchecked
            step = self.completed_steps
            groups = self.sample(self.context.step_indices(step), (Stream.TRAINING, step), None)
            check_kl(self.collector.collect(groups), max_kl)

    def last_good_weights(self) -> Mapping[str, Tensor] | None:
        if self._weights_within_max_kl is None:
            return None
        return LazyWeights(getters(self.gather_weights()) | getters(self._weights_within_max_kl))

    def training_state(self) -> dict[str, Any]:
        state = super().training_state() | {"first_entropy": self.collapse_detector.initial_entropy}
        return state | {"monitors": self.monitors.detector.state()} if self.monitors else state

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        super().load_training_state(state)
        self.collapse_detector.initial_entropy = state["first_entropy"]
        if self.monitors:
            self.monitors.detector.load_state(state.get("monitors"))

    @cached_property
    def collector(self) -> RolloutCollector:
        """The run's `RolloutCollector`. Use it only after the process group is initialised."""
        reference = partial(as_reference, self.backbone, self.reference)
        return RolloutCollector(
            run_policy=self.run_policy,
            temperature=self.options.sampling.temperature,
            reference=reference if self.options.needs_reference_model else None,
            batch_plan=self.context.batch_plan,
            rank=self.global_rank,
            device=self.device,
        )

    def _inspect(self, groups: list[Request], rollout: Rollout) -> None:
        """Checks and logs the policy that has sampled the replies, before its weights change."""
        if self.has_one_pass:
            self.collector.fill_in(rollout, self._first_passes)
            self._first_passes.clear()
        check_kl(rollout, self.options.algorithm_options.kl_limit)
        if self._keeps_weights:
            self._copy_weights_within_max_kl()
        reply_metrics.add_rollout_metrics(rollout, "train", self.train_metrics)
        self.samples_to_log = reply_metrics.first_samples(groups, rollout)
        self.collapse_detector.warn_if_collapsed(groups, rollout, self.completed_steps + 1)

    def _score(self, stage: str | None, groups: Iterator[tuple[int, Request]]) -> None:
        """Scores the replies, and adds what the reward sources log to the metrics of `stage`.

        If `stage` is None, those values are dropped.
        """
        step, total, per_epoch = (
            self.completed_steps,
            self.context.total_steps,
            self.context.steps_per_epoch,
        )
        state = TrainerState(
            step, total, step / per_epoch, math.ceil(total / per_epoch), self.global_rank == 0
        )
        tokenizer, (groups, scored) = self.backbone.chat_format.tokenizer, tee(groups)
        logged = self.reward.score_as_they_come(groups, tokenizer, state)
        if self.monitors and stage == "val":
            logged += self.monitors.score(scored, tokenizer, state)
        means = self.train_metrics if stage == "train" else self.val_metrics
        for name, value in logged if stage else ():
            means.add(f"{stage}/logged/{name}", value)

    def _sample_and_choose(self, indices: list[int]) -> list[Request]:
        """Samples and scores replies, and returns the groups that `choose_groups` selects.

        Only the first batch's scores are logged, since the selection would bias the mean.
        """
        groups = self.sample_for_training(indices, partial(self._score, "train"))
        reply_metrics.add_score_metrics(groups, self.reward.names, "train", self.train_metrics)
        draws, size = count(1), len(self.context.data.train)

        def sample_more() -> list[Request]:
            seed = (Stream.REFILL, self.completed_steps, next(draws))
            rng = np.random.default_rng([self.options.seed, *seed])
            if mixture := self.context.data.mixture:
                more = mixture.sample(len(indices), rng)
            else:
                more = rng.choice(size, len(indices), replace=size < len(indices)).tolist()
            return self.sample(more, seed, partial(self._score, None))

        groups = self.choose_groups(groups, sample_more)
        for phase, seconds in self.sampling_seconds.items():
            self.train_metrics.add(f"time/{phase}", seconds)
        return groups

    def _penalized_scores(self, rollout: Rollout) -> Tensor:
        options, limit = self.options.algorithm_options, self.options.sampling.token_limit()
        scores = rollout.scores.where(rollout.stopped, rollout.scores - options.no_stop_penalty)
        if buffer := options.overlong_buffer * limit:
            scores = scores - policy_gradient.overlong_penalty(rollout.lengths, limit, buffer)
        return scores

    def _update(
        self,
        rollout: Rollout,
        estimates: AdvantageEstimates,
        minibatch: Minibatch,
        before_step: Hook,
    ) -> None:
        options, members = self.options.algorithm_options, minibatch.prompt_indices
        is_trained = ~rollout.scores.isnan()
        if options.mask_truncated:
            is_trained &= rollout.stopped
        mask = rollout.loss_mask & is_trained[..., None]
        weights, limit = torch.zeros(2, *mask.shape), self.options.sampling.token_limit()
        weights[0, members] = policy_gradient.loss_weights(
            mask[members], options.loss_normalization, limit
        )
        weights[1, members] = policy_gradient.loss_weights(mask[members], "token", limit)
        tables = (
            rollout.log_probs,
            rollout.sampler_log_probs,
            estimates.advantages,
            *weights,
            rollout.ref_log_probs,
            rollout.values,
            estimates.returns,
        )

        def closure(microbatch: MicroBatch) -> Tensor:
            prompts = microbatch.indices
            selected = [
                None if table is None else self.to_device(rollout.select_tokens(table, prompts))
                for table in tables
            ]
            lengths = (
                rollout.loss_mask[prompts].sum(-1).flatten().to(self.device, non_blocking=True)
            )
            inputs = TokenInputs._make([*selected, lengths])
            return (
                self.compute_loss(rollout, inputs, minibatch, microbatch) * microbatch.loss_weight
            )

        tokens = self.example_token_counts(rollout, minibatch)
        microbatches = self.split_microbatches(members, tokens)
        self.update_weights(
            [partial(closure, microbatch) for microbatch in microbatches], before_step
        )

    def _copy_weights_within_max_kl(self) -> None:
        copies = self._weights_within_max_kl = self._weights_within_max_kl or {}
        self.weight_updater.release_gathered_weights()
        for name, tensor in full_state_dict(self.model, lambda _, x: x.requires_grad).items():
            copies[name] = copies[name].copy_(tensor) if name in copies else tensor.clone()

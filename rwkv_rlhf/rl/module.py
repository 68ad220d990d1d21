"""The base class of the methods that train on their own samples. One step is one iteration:

    sample replies -> several optimizer updates

Prompts, samples and minibatches follow from the seed and the iteration's number, so a resumed run
needs no random state, and the number of ranks changes nothing but rounding.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.schemas.kinds import PROMPT_ONLY
from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example, Truncation
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding.requests import Request, sample_seeds
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.device import total_gpu_bytes
from rwkv_rlhf.options.generation import REPLY_TOKENS
from rwkv_rlhf.options.online import OnlineRunOptions
from rwkv_rlhf.rl.reply_metrics import (
    add_reply_metrics,
    logged_val_prompts,
    reply_metric_names,
    sample_row,
)
from rwkv_rlhf.rl.rollout_engine import RolloutEngine, generation_bytes
from rwkv_rlhf.rl.sampler import Scorer, sample_replies
from rwkv_rlhf.runs.best_metric import check_is_logged
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.runs.text_logging import log_val_samples
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.tools import load_toolset
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup.memory import GenerationBytes


class Stream(IntEnum):
    """Labels that go into seeds, so that each use of randomness in a run is independent."""

    TRAINING = 0
    VALIDATION = 1
    MINIBATCHES = 2
    REFILL = 3


class Minibatch(NamedTuple):
    """The prompts of one optimizer update on all ranks, as indices into the iteration's prompts."""

    prompt_indices: list[int]
    epoch: int  # which pass over this iteration's replies it belongs to


class OnlineModule(TrainingModule):
    """The base class of the methods that sample replies from the policy and train on them.

    It samples with any configured tools, and also validates once before the first step. The keys of
    `summary_labels` are metric names without `train/` or `val/`.
    """

    options: OnlineRunOptions
    model: Backbone
    dataset_kind = PROMPT_ONLY

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        options, prompts = self.options, context.batch_plan.global_batch_size
        if options.minibatches > prompts:
            raise UserError(
                f"An iteration has {prompts} prompts, too few for "
                f"{context.method_name}.minibatches ({options.minibatches}). Raise data.batch_size."
            )
        options.sampling.check_stops(backbone.architecture.vocab_size)
        self.toolset = load_toolset(options.tools, context.data.columns)
        self.sampling_seconds: Counter[str] = Counter()  # since this step began to sample
        self.val_metric_names = reply_metric_names(bool(self.toolset))
        self._val_samples: list[dict[str, Any]] = []  # of the validation in progress

    # Helpers for subclasses

    def sample_for_training(self, indices: list[int], score: Scorer | None = None) -> list[Request]:
        """Samples this step's replies to the given training prompts, and records their metrics."""
        self.sampling_seconds.clear()
        groups = self.sample(indices, (Stream.TRAINING, self.completed_steps), score)
        add_reply_metrics(groups, "train", self.train_metrics)
        return groups

    def sample_for_validation(
        self, indices: list[int], score: Scorer | None = None
    ) -> list[Request]:
        """Samples replies to the given validation prompts, with the same seeds every time."""
        prompts = [self.context.data.val[index] for index in indices]
        seeds = [(self.options.seed, Stream.VALIDATION, index) for index in indices]
        groups = self._sample(prompts, seeds, score)
        add_reply_metrics(groups, "val", self.val_metrics)
        logged = logged_val_prompts(len(self.context.data.val))
        self._val_samples += [
            sample_row(group)
            for index, group in zip(indices, groups, strict=True)
            if index in logged
        ]
        return groups

    def sample(
        self, indices: list[int], seed: Sequence[int], score: Scorer | None
    ) -> list[Request]:
        """Samples replies to the given training prompts. `seed` must start with a `Stream`."""
        prompts = [self.context.data.train[index] for index in indices]
        seeds = [(self.options.seed, *seed, place) for place in range(len(prompts))]
        return self._sample(prompts, seeds, score)

    def minibatches(self, prompts: int) -> Iterator[Minibatch]:
        """Shuffles the iteration's prompts for each epoch, and yields them in minibatches."""
        for epoch in range(self.options.algorithm_options.epochs):
            seed = [self.options.seed, Stream.MINIBATCHES, self.completed_steps, epoch]
            order = np.random.default_rng(seed).permutation(prompts)
            for part in np.array_split(order, self.options.minibatches):
                yield Minibatch(part.tolist(), epoch)

    def add_microbatch_metrics(self, microbatch: MicroBatch, **metrics: Tensor) -> None:
        """Adds each tensor to the running mean `train/NAME`, unless the micro-batch is padding."""
        if not microbatch.is_padding:
            for name, values in metrics.items():
                self.train_metrics.add(f"train/{name}", values)

    # TrainingModule's hooks

    @classmethod
    def default_max_length(cls, options: OnlineRunOptions, can_cut: bool) -> int | None:
        length = super().default_max_length(options, can_cut)
        if length and options.sampling.token_limit() >= length:  # keep the prompt's usual room
            return length - REPLY_TOKENS + options.sampling.token_limit()
        return length

    @classmethod
    def truncation(cls, options: OnlineRunOptions) -> Truncation:
        return Truncation(options.max_prompt_tokens)

    @classmethod
    def prepare_chat_format(cls, options: OnlineRunOptions, chat_format: ChatFormat) -> ChatFormat:
        toolset = load_toolset(options.tools)
        return toolset.add_to(chat_format) if toolset else chat_format

    def max_example_tokens(self, example: Example) -> int:
        return (
            example.num_tokens
            + self.options.algorithm_options.samples * self.options.sampling.token_limit()
        )

    def prepare_models(self) -> None:
        super().prepare_models()
        setup = self.context.trainer_setup
        self.engine = RolloutEngine(self.backbone, self.options, self.toolset, setup)

    def generation_bytes(self) -> GenerationBytes:
        setup, gpu_bytes = self.context.trainer_setup, total_gpu_bytes(self.device)
        return generation_bytes(self.backbone, self.options, setup, gpu_bytes)

    def summary_table(self, history: Sequence[Metrics]) -> list[Sequence[object]]:
        stage = "val" if self.context.data.val else "train"
        rows: list[Sequence[object]] = []
        names = dict.fromkeys(name.partition("/")[2] for row in history for name in row)
        sources = {
            name: f"From {name.partition('/')[2]}" for name in names if name.startswith("reward/")
        }
        labels = {**self.summary_labels, **(sources if len(sources) > 1 else {})}
        labels |= {x: f"Monitor {x.partition('/')[2]}" for x in names if x.startswith("monitor/")}
        for name, label in labels.items():
            logged = [row for row in history if f"{stage}/{name}" in row]
            if logged:
                # A resumed run's history may lack the value from its start.
                is_start = logged[0]["step"] == (0 if stage == "val" else 1)
                first, last = (row[f"{stage}/{name}"] for row in (logged[0], logged[-1]))
                rows.append((label, first if is_start else "", last))
        if stage == "val":
            return [("On held-out prompts", "Start", "End"), *rows]
        return [("On training prompts", "First step", "Last steps"), *rows]

    def closing_warnings(self, history: Sequence[Metrics]) -> list[str]:
        name = "val/stop_rate" if self.context.data.val else "train/stop_rate"
        rates = [row[name] for row in history if name in row]
        if not rates or rates[-1] >= 0.5:
            return []
        limit = "sampling.max_new_tokens" + (" or tools.max_turns" if self.toolset else "")
        return [
            f"at the end, {1 - rates[-1]:.0%} of the replies never stopped, and were cut off. Read "
            f"samples.jsonl. If they only need more room, raise {limit}."
        ]

    def on_train_start(self) -> None:
        super().on_train_start()
        if not self.completed_steps and self.context.total_steps and self.context.data.val:
            self._validate_at_start()

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        self._log_val_samples()

    def _log_val_samples(self) -> None:
        samples, self._val_samples = self._val_samples, []
        if self.trainer.is_global_zero:
            for logger in self.loggers:
                log_val_samples(logger, samples, self.completed_steps)

    def _validate_at_start(self) -> None:
        """Validates the untrained model, and logs the metrics as step 0.

        This runs outside Lightning's loop, so that no callback takes the untrained model for the
        best one.
        """
        with torch.no_grad(), self.trainer.precision_plugin.val_step_context():
            for batch in self.val_dataloader():
                self.validation_step(batch)
        metrics = self.finish_validation()
        for logger in self.loggers:
            if isinstance(logger, RunFolderLogger):
                logger.log_row({"step": 0, "epoch": 0, "seconds": 0, **metrics})
            else:
                logger.log_metrics(metrics, step=0)
        self._log_val_samples()
        if monitor := self.options.checkpoint.monitor:  # only now is it known what the rewards log
            check_is_logged(monitor, metrics)
        shown = [f"{x} {metrics[x]:.3f}" for x in self.progress_bar_metrics if x in metrics]
        if self.options.trainer.enable_progress_bar and shown:
            console.info(f"step 0/{self.context.total_steps}  {'  '.join(shown)}")

    def _sample(
        self, prompts: Sequence[Example], seeds: Sequence[Sequence[int]], score: Scorer | None
    ) -> list[Request]:
        def generate(requests: Sequence[Request]) -> Iterator[Request]:
            self.weight_updater.release_gathered_weights()
            return self.engine.generate(requests, self.throughput)

        requests, samples = [], self.options.algorithm_options.samples
        for prompt, seed in zip(prompts, seeds, strict=True):
            assert prompt.record
            tokens, text = prompt.prompt[:, 0].tolist(), prompt.record.prompt
            requests.append(
                Request(tokens, sample_seeds(seed, samples), text, columns=prompt.record.columns)
            )
        rank, ranks = self.global_rank, self.trainer.world_size
        with torch.no_grad():
            return sample_replies(requests, generate, score, rank, ranks, self.sampling_seconds)

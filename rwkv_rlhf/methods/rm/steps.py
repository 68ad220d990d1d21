"""Trains a process reward model, which predicts whether each reasoning step is correct."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from rwkv_rlhf.data.schemas.kinds import STEPWISE
from rwkv_rlhf.data.tokenized.examples import Example, Truncation
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.rm.base import RewardModuleBase, head_outputs
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models.reward.readouts import StepReadout
from rwkv_rlhf.objectives.steps import first_error, first_error_f1
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.text.steps import DEFAULT_SEPARATOR
from rwkv_rlhf.training.module import MonitoredMetric


class StepModule(RewardModuleBase):
    """Trains a process reward model to predict whether each reasoning step is correct.

    The loss is binary cross-entropy at the end of each step, and all steps have equal weight.
    """

    dataset_kind = STEPWISE
    monitor = MonitoredMetric("val/loss", "min")
    val_metric_names = (
        "loss",
        "accuracy",
        "correct_steps",
        "errors_found",
        "clean_accepted",
        "first_error_f1",
        "reward",
        "reward_std",
    )
    progress_bar_metrics = ("train/loss", "train/accuracy", "val/accuracy", "val/first_error_f1")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "val/accuracy": "Validation accuracy, by step",
        "val/correct_steps": "Baseline: every step is correct",
        "val/first_error_f1": "First-error F1",
        "val/loss": "Validation loss",
        "train/loss": "Training loss",
    }
    custom_loss_arguments = ("logits", "labels")

    def build_readout(self) -> StepReadout:
        return StepReadout(self.options.rm.step_aggregation)

    @classmethod
    def truncation(cls, options: RewardRunOptions) -> Truncation:
        return Truncation(options.data.max_length, keep_eos=False)

    @classmethod
    def prepare_chat_format(cls, options: RewardRunOptions, chat_format: ChatFormat) -> ChatFormat:
        separator = options.rm.step_separator or chat_format.step_separator or DEFAULT_SEPARATOR
        if not chat_format.tokenizer.encode(separator):
            raise UserError(f"The tokenizer drops {separator!r}. Set another rm.step_separator.")
        return replace(chat_format, step_separator=separator)

    def count_loss_terms(self, example: Example) -> int:
        return len(self._trained_labels(example))

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        counts = [example.response_lengths[0] for example in examples]
        outputs = head_outputs(self.model, examples).split(counts)
        trained = list(map(self._trained_labels, examples))
        logits = torch.cat([own[: len(x), 0] for own, x in zip(outputs, trained, strict=True)])
        labels = self.to_device([label for own in trained for label in own])
        if self.custom_loss:
            losses = self.custom_loss(logits=logits, labels=labels)
        else:
            losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        metrics = {"loss": losses, "accuracy": (logits >= 0) == labels.bool()}
        if self.training:
            return metrics
        return metrics | {"correct_steps": labels} | self._solution_metrics(outputs, trained)

    def derive_val_metrics(self, means: Metrics) -> Metrics:
        found, accepted = means.get("val/errors_found"), means.get("val/clean_accepted")
        if found is None or accepted is None:
            return means
        return means | {"val/first_error_f1": first_error_f1(found, accepted)}

    def fixed_on_resume(self) -> dict[str, Any]:
        return super().fixed_on_resume() | {"rm.step_aggregation": self.options.rm.step_aggregation}

    def _trained_labels(self, example: Example) -> tuple[bool, ...]:
        """Returns the labels of the reasoning steps to train on.

        Truncated steps are dropped, and with `rm.stop_at_first_error`, so are the steps after the
        first wrong one.
        """
        labels = example.labels[: example.response_lengths[0]]
        if self.options.rm.stop_at_first_error and not all(labels):
            return labels[: first_error(labels) + 1]
        return labels

    def _solution_metrics(
        self, outputs: Sequence[Tensor], labels: Sequence[Sequence[bool]]
    ) -> dict[str, Tensor]:
        readout = self.model.readout
        predictions = [readout.predict(own).cpu() for own in outputs]
        rewards = torch.cat([readout.rewards(own)[-1] for own in predictions])
        blamed = torch.tensor([first_error((own[:, 0] >= 0.5).tolist()) for own in predictions])
        errors = torch.tensor(list(map(first_error, labels)))
        return {
            "reward": rewards,
            "squared_reward": rewards.square(),
            "errors_found": (blamed == errors)[errors >= 0],
            "clean_accepted": (blamed == errors)[errors < 0],
        }

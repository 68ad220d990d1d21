"""Trains a policy on preference pairs with DPO, IPO, SimPO or ORPO."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.schemas.kinds import PREFERENCE
from rwkv_rlhf.data.tokenized.cache import cache_folder
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.data.tokenized.pairs import Pairs
from rwkv_rlhf.distributed.collectives import all_reduce_sum, any_rank
from rwkv_rlhf.methods.dpo.options import DPORunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import response_log_probs
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.objectives.dpo import implicit_reward, preference_loss, robust_loss
from rwkv_rlhf.storage import atomic
from rwkv_rlhf.storage.weights import write_weights
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.offline import OfflineModule


class DPOModule(OfflineModule):
    """Trains a policy on preference pairs with the DPO, IPO, SimPO or ORPO loss.

    The reference model is the policy before its first step. Its log-probabilities are computed once
    and cached beside the tokenised data, so no copy of the model is needed.
    """

    options: DPORunOptions
    model: Backbone
    dataset_kind = PREFERENCE
    monitor = MonitoredMetric("val/loss", "min")
    val_metric_names: Sequence[str] = (
        "loss",
        "accuracy",
        "margin",
        "chosen_log_prob",
        "rejected_log_prob",
    )
    progress_bar_metrics = ("train/loss", "train/accuracy", "val/accuracy")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "val/accuracy": "Validation accuracy of the implicit reward",
        "val/loss": "Validation loss",
        "train/loss": "Training loss",
    }
    custom_loss_arguments = (
        "chosen_log_probs",
        "rejected_log_probs",
        "ref_chosen_log_probs",
        "ref_rejected_log_probs",
        "chosen_lengths",
        "rejected_lengths",
    )

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        self.ref_log_probs: dict[str, Tensor] = {}  # by split: [examples, max responses]
        self._ref_fingerprint = weights_digest(backbone)
        options = self.options.dpo
        if options.loss == "robust" and not options.label_smoothing:
            console.info(
                "Warning: dpo.label_smoothing is 0, so the robust loss is plain DPO. Set it to the "
                "fraction of the labels that may be flipped, such as 0.1.",
                "yellow",
            )
        # The SFT loss is a mean over the tokens of a whole step, or of all the validation data.
        self._mean_chosen_tokens: dict[str, float] = {}
        if options.sft_coef and context.data.val:
            self._mean_chosen_tokens["val"] = _mean_chosen_tokens(context.data.val)
            self.val_metric_names = (*self.val_metric_names, "sft_loss")

    def prepare_reference(self) -> None:
        wanted = self.custom_loss.argument_names if self.custom_loss else ()
        if self.options.dpo.loss in ("simpo", "orpo") and not any("ref_" in x for x in wanted):
            return
        cache_file = _ref_cache_file(self.context, self._ref_fingerprint)
        if not any_rank(not cache_file.exists(), self.device):
            self.ref_log_probs = load_file(cache_file)
            return
        console.info("Computing the reference model's log-probabilities, once.")
        splits = {"train": self.context.data.train, "val": self.context.data.val}
        self.ref_log_probs = {
            name: self._log_probs_of_split(split) for name, split in splits.items()
        }
        if self.local_rank == 0:
            atomic.write_shared(cache_file, lambda path: write_weights(path, self.ref_log_probs))

    def run_step(self, indices: list[int]) -> None:
        if self.options.dpo.sft_coef:
            examples = [self.context.data.train[index] for index in indices]
            self._mean_chosen_tokens["train"] = _mean_chosen_tokens(examples)
        super().run_step(indices)

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        options, stage = self.options.dpo, "train" if self.training else "val"
        beta, margin = options.beta, options.margin
        assert beta is not None and margin is not None, "resolved"
        log_probs = response_log_probs(self.model, examples, self.device)
        lengths = self.to_device([x for example in examples for x in example.response_lengths])
        ref_log_probs = torch.zeros_like(log_probs)
        if self.ref_log_probs:
            table = self.ref_log_probs[stage]
            rows = [
                table[index, : len(example.responses)]
                for index, example in zip(indices, examples, strict=True)
            ]
            ref_log_probs = self.to_device(torch.cat(rows))
        rewards = implicit_reward(options.loss, log_probs, ref_log_probs, lengths)
        pairs = Pairs(examples, margin, self.device)

        def pair_losses(winner: Tensor, loser: Tensor) -> Tensor:
            if self.custom_loss:
                return self.custom_loss(
                    chosen_log_probs=log_probs[winner],
                    rejected_log_probs=log_probs[loser],
                    ref_chosen_log_probs=ref_log_probs[winner],
                    ref_rejected_log_probs=ref_log_probs[loser],
                    chosen_lengths=lengths[winner],
                    rejected_lengths=lengths[loser],
                )
            sft_loss = -(log_probs / lengths)[winner]
            return preference_loss(
                options.loss, rewards[winner] - rewards[loser], sft_loss, beta, pairs.margin
            )

        def robust_pair_losses(winner: Tensor, loser: Tensor) -> Tensor:
            flipped = pair_losses(loser, winner)
            return robust_loss(pair_losses(winner, loser), flipped, options.label_smoothing)

        losses = pairs.expected_loss(robust_pair_losses if options.label_smoothing else pair_losses)
        metrics = {
            "loss": pairs.mean_per_example(losses),
            **pairs.accuracy_and_margin(rewards),
            "chosen_log_prob": log_probs[pairs.chosen],
            "rejected_log_prob": log_probs[pairs.rejected],
        }
        if options.sft_coef:
            metrics["sft_loss"] = -_of_chosen(log_probs, pairs) / self._mean_chosen_tokens[stage]
            metrics["loss"] = metrics["loss"] + options.sft_coef * metrics["sft_loss"]
        return metrics

    def fixed_on_resume(self) -> dict[str, Any]:
        return {"dpo.loss": self.options.dpo.loss}

    def monitor_settings(self) -> list[Any]:
        settings = [self.options.dpo.sft_coef, self.options.dpo.label_smoothing]
        return settings if any(settings) else []  # stored runs have neither

    def _log_probs_of_split(self, split: Sequence[Example]) -> Tensor:
        most_responses = max((len(example.responses) for example in split), default=1)
        table = torch.zeros(len(split), most_responses, device=self.device)
        batches = list(self.context.batch_plan.sequential_batches(len(split)))
        for indices in console.progress("Reference model", "batches", items=batches):
            for microbatch in self.microbatches_of(split, indices):
                examples = [split[index] for index in microbatch.indices]
                log_probs = response_log_probs(self.model, examples, self.device)
                if microbatch.is_padding:
                    continue
                rows = log_probs.split([len(example.responses) for example in examples])
                for index, row in zip(microbatch.indices, rows, strict=True):
                    table[index, : len(row)] = row
        return all_reduce_sum(table).cpu()


def _of_chosen(values: Tensor, pairs: Pairs) -> Tensor:
    """Selects the chosen response's entry of `values`, [responses], for each example: [examples].

    A ranking, a tie or a soft label gives a mean, with the weights that its loss has.
    """
    return pairs.mean_per_example(pairs.expected_loss(lambda winner, _: values[winner]))


def _mean_chosen_tokens(examples: Sequence[Example]) -> float:
    lengths = torch.tensor([x for example in examples for x in example.response_lengths]).float()
    return float(_of_chosen(lengths, Pairs(examples, 0.0, lengths.device)).mean())


def _ref_cache_file(context: RunContext, model_fingerprint: str) -> Path:
    """Returns the path of the cache file for the reference model's log-probabilities.

    The name is a hash of everything that affects them, including settings that only affect
    rounding.
    """
    data, setup = context.data, context.trainer_setup
    inputs = [model_fingerprint, data.digest, data.val_digest, context.batch_plan]
    arithmetic = [
        setup.trainer.precision,
        context.options.trainer.tf32,
        context.options.model.compile,
        setup.sharding_description,
        setup.trainer.strategy.root_device.type,
    ]
    digest = hashlib.sha256(repr([inputs, arithmetic]).encode()).hexdigest()
    return cache_folder(context.options.data) / f"reference-{digest[:32]}.safetensors"

"""Trains a policy with KTO, on replies that are each labelled good or bad."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.dataset import DatasetSplits
from rwkv_rlhf.data.schemas.kinds import UNPAIRED
from rwkv_rlhf.data.tokenized.examples import Example, images_of
from rwkv_rlhf.distributed.collectives import all_gather_object
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.methods.kto.options import KTOOptions, KTORunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import response_log_probs
from rwkv_rlhf.models.reference_model import as_reference, clone_for_reference
from rwkv_rlhf.objectives.kto import kto_loss
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.offline import OfflineModule


class KTOModule(OfflineModule):
    """Trains a policy with KTO, on replies that are each labelled good or bad.

    KTO's baseline is an estimate of the KL from the reference model: the mean log-ratio when each
    prompt is paired with the replies of the previous record. It is estimated over the whole step
    before any micro-batch is trained on.
    """

    options: KTORunOptions
    model: Backbone
    dataset_kind = UNPAIRED
    monitor = MonitoredMetric("val/loss", "min")
    val_metric_names = ("loss", "kl", "desirable_reward", "undesirable_reward")
    progress_bar_metrics = ("train/loss", "train/kl", "val/loss")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "val/desirable_reward": "Implicit reward of good held-out replies",
        "val/undesirable_reward": "Implicit reward of bad held-out replies",
        "val/loss": "Validation loss",
        "train/loss": "Training loss",
    }
    custom_loss_arguments = ("log_probs", "ref_log_probs", "labels", "kl")

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        if context.batch_plan.global_batch_size < 2:
            raise UserError("KTO needs at least 2 records in a step. Raise data.batch_size.")
        _report_balance(context.data, self.options.kto)
        self.reference = clone_for_reference(backbone)
        self._kl = 0.0  # the KL estimate for the current step or validation batch
        self._ref_log_probs: dict[int, Tensor] = {}  # for the same examples, by index

    def count_loss_terms(self, example: Example) -> int:
        return len(example.responses)

    def run_step(self, indices: list[int]) -> None:
        self._estimate_kl(self.context.data.train, indices)
        self.train_metrics.add("train/kl", self._kl)
        super().run_step(indices)

    def validation_step(self, batch: Tensor) -> None:
        # The baseline is that of the whole batch, whichever sources its records come from.
        self._estimate_kl(self.context.data.val, batch.tolist())
        self.val_metrics.add("val/kl", self._kl)
        super().validation_step(batch)

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        options, labels = self.options.kto, [x for example in examples for x in example.labels]
        log_probs = response_log_probs(self.model, examples, self.device)
        reference = self.to_device(torch.cat([self._ref_log_probs[index] for index in indices]))
        is_good = self.to_device(labels).bool()
        if self.custom_loss:
            kl = torch.full_like(reference, self._kl)
            losses = self.custom_loss(
                log_probs=log_probs, ref_log_probs=reference, labels=is_good, kl=kl
            )
        else:
            losses = kto_loss(log_probs - reference, is_good, self._kl, options.beta)
        weights = torch.where(is_good, options.desirable_weight, options.undesirable_weight)
        rewards = options.beta * (log_probs - reference)
        # Index with lists, because a boolean mask would synchronise with the device.
        good, bad = ([at for at, x in enumerate(labels) if x == wanted] for wanted in (True, False))
        return {
            "loss": weights * losses,
            "desirable_reward": rewards[good],
            "undesirable_reward": rewards[bad],
        }

    @torch.no_grad()
    def _estimate_kl(self, split: Sequence[Example], indices: list[int]) -> None:
        """Estimates the batch's KL baseline from mismatched prompts and replies, into `_kl`.

        It also stores the reference log-probabilities of the real replies, because they share their
        prompts, and so a forward pass, with the mismatched ones.
        """
        own = [split[index] for index in indices]
        mismatched = [
            own[at - 1]._replace(prompt=example.prompt, images=images_of([own[at - 1], example]))
            for at, example in enumerate(own)
        ]
        tokens = [
            x.num_tokens + y.num_tokens - len(x.prompt)
            for x, y in zip(own, mismatched, strict=True)
        ]
        local: dict[int, tuple[Tensor, Tensor]] = {}
        for places, is_padding in self.split_microbatches(range(len(own)), tokens):
            ours, others = [own[at] for at in places], [mismatched[at] for at in places]
            policy = response_log_probs(self.model, others, self.device).cpu()
            with as_reference(self.model, self.reference) as model:
                reference = response_log_probs(model, ours + others, self.device).cpu()
            of_ours, of_others = reference[: -len(policy)], reference[-len(policy) :]
            rows = of_ours.split([len(example.responses) for example in ours])
            ratios = (policy - of_others).split([len(example.responses) for example in others])
            if not is_padding:
                local |= dict(zip(places, zip(rows, ratios, strict=True), strict=True))
        found = {at: value for part in all_gather_object(local) for at, value in part.items()}
        self._ref_log_probs = {indices[at]: row for at, (row, _) in found.items()}
        self._kl = float(torch.cat([found[at][1] for at in sorted(found)]).mean().clamp(min=0))


def _report_balance(data: DatasetSplits, options: KTOOptions) -> None:
    """Prints the counts of good and bad labels, and warns if they are out of balance.

    The KTO paper recommends a weighted ratio of good to bad replies between 1 and 4/3.
    """
    draws = data.mixture.draws_per_example() if data.mixture else [1.0] * len(data.train)
    good = bad = 0.0
    for example, count in zip(data.train, draws, strict=True):
        good += count * example.labels.count(True)
        bad += count * example.labels.count(False)
    period = " in an epoch of the mixture" if data.mixture else ""
    console.info(f"Labels: {good:,.0f} good and {bad:,.0f} bad{period}.")
    if not (good and bad):
        console.info(
            "Warning: all labels are equal. Check the label column and --data.labels.", "yellow"
        )
    elif (
        not 0.9 * (weighted := bad * options.undesirable_weight)
        <= good * options.desirable_weight
        <= 1.5 * weighted
    ):
        console.info(
            f"Warning: the labels are out of balance. --kto.desirable_weight {weighted / good:.3g} "
            "would even them out.",
            "yellow",
        )

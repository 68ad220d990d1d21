"""Supervised fine-tuning: the mean loss over the assistant's tokens."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from torch import Tensor

from rwkv_rlhf.data.schemas.kinds import SUPERVISED
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.log_probs import compute_log_probs, pack_examples
from rwkv_rlhf.training.module import MonitoredMetric
from rwkv_rlhf.training.offline import OfflineModule


class SFTModule(OfflineModule):
    """Fine-tunes a model with cross-entropy, averaged over all assistant tokens in a step."""

    model: Backbone
    dataset_kind = SUPERVISED
    monitor = MonitoredMetric("val/loss", "min")
    progress_bar_metrics = ("train/loss", "val/loss")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "val/loss": "Validation loss, nats per token",
        "train/loss": "Training loss",
    }
    custom_loss_arguments = ("log_probs",)

    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        log_probs = compute_log_probs(self.model, pack_examples(examples, self.device)).log_probs
        return {"loss": self.custom_loss(log_probs=log_probs) if self.custom_loss else -log_probs}

    def count_loss_terms(self, example: Example) -> int:
        return sum(example.response_lengths)

"""On-policy distillation: the student learns the teacher's distribution on its own samples."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.replies import as_example
from rwkv_rlhf.methods.distill.options import DistillRunOptions
from rwkv_rlhf.models import Backbone, load_backbone_mmap
from rwkv_rlhf.models.base import Chunking
from rwkv_rlhf.models.chunks import Outputs, Rows
from rwkv_rlhf.models.frozen import place_frozen
from rwkv_rlhf.models.log_probs import pack_examples, read_response_tokens
from rwkv_rlhf.models.parameters import weights_digest
from rwkv_rlhf.objectives.distillation import generalized_jsd
from rwkv_rlhf.rl.module import OnlineModule
from rwkv_rlhf.rl.reply_metrics import first_samples
from rwkv_rlhf.storage.model_folder import refuse_reward_model
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.module import MonitoredMetric


class DistillModule(OnlineModule):
    """Trains a student to match a teacher's next-token distribution on replies that it samples.

    The loss is the generalised Jensen-Shannon divergence. The teacher is never sharded: every
    device holds a full copy.
    """

    options: DistillRunOptions
    monitor = MonitoredMetric("val/loss", "min")
    progress_bar_metrics = ("train/loss", "train/reply_length", "val/loss")
    summary_labels: ClassVar[Mapping[str, str]] = {
        "loss": "Divergence from the teacher, nats per token",
        "reply_length": "Reply length, tokens",
        "stop_rate": "Fraction of replies that stop",
    }

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        self.val_metric_names = ["loss", *self.val_metric_names]
        # The tuple keeps the teacher from becoming a submodule, which the strategy would shard.
        self._frozen_models = (_load_teacher(self.options, backbone),)

    def place_frozen_models(self) -> Sequence[Backbone]:
        place_frozen(self._frozen_models[0], self.device, self.context.trainer_setup.compute_dtype)
        return self._frozen_models

    def fixed_on_resume(self) -> dict[str, Any]:
        return {"the teacher": weights_digest(self._frozen_models[0])}

    def run_step(self, indices: list[int]) -> None:
        groups = self.sample_for_training(indices)
        self.train_metrics.add("time/sample", self.sampling_seconds["sample"])
        self.samples_to_log = first_samples(groups, None)
        examples = list(map(as_example, groups))

        def closure(microbatch: MicroBatch, tokens: int) -> Tensor:
            losses = self._compute_losses(examples, microbatch)
            self.add_microbatch_metrics(microbatch, loss=losses)
            return losses.sum() / tokens * microbatch.loss_weight

        with self.train_metrics.time("time/update"):
            for members, _ in self.minibatches(len(examples)):
                tokens = sum(sum(examples[index].response_lengths) for index in members)
                microbatches = self._split(examples, members)
                self.update_weights([partial(closure, each, tokens) for each in microbatches])

    def validate_batch(self, indices: list[int]) -> None:
        examples = list(map(as_example, self.sample_for_validation(indices)))
        for microbatch in self._split(examples, range(len(examples))):
            losses = self._compute_losses(examples, microbatch)
            if not microbatch.is_padding:
                self.val_metrics.add("val/loss", losses)

    def _split(self, examples: Sequence[Example], members: Sequence[int]) -> list[MicroBatch]:
        return self.split_microbatches(members, [examples[index].num_tokens for index in members])

    def _compute_losses(self, examples: Sequence[Example], microbatch: MicroBatch) -> Tensor:
        """Returns the student's divergence from the teacher at each sampled token, as [tokens].

        The logits are computed in chunks, so neither model's full logits are held in memory.
        """
        batch = pack_examples([examples[index] for index in microbatch.indices], self.device)
        (teacher,), temperature = self._frozen_models, self.options.sampling.temperature
        limit = self.model.chunking.max_tokens
        # The teacher's hidden states grow with the batch, so those of a cut batch wait on the host.
        store = torch.device("cpu") if limit and len(batch.tokens) > limit else self.device

        def keep(hidden: Tensor, _: Rows) -> Outputs:
            return ((hidden / temperature).to(store, teacher.head.weight.dtype),)

        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            (taught,) = read_response_tokens(teacher, batch, keep, Chunking(limit))

        def compare(hidden: Tensor, rows: Rows) -> Outputs:
            own = taught[rows.to(store) if isinstance(rows, Tensor) else rows].to(self.device)

            def divergence(logits: Tensor, part: slice) -> Tensor:
                target = teacher.head(own[part])[:, : logits.shape[1]]
                return generalized_jsd(logits, target, self.options.distill.beta)

            return (self.model.head(hidden / temperature, divergence),)

        return read_response_tokens(self.model, batch, compare)[0]


def _load_teacher(options: DistillRunOptions, student: Backbone) -> Backbone:
    source = options.distill.teacher or ""
    refuse_reward_model(source)
    teacher = load_backbone_mmap(source, trust_remote_code=options.model.trust_remote_code)
    sizes = teacher.architecture.vocab_size, student.architecture.vocab_size
    if teacher.has_tokenizer:
        is_same = teacher.chat_format.tokenizer.equals(student.chat_format.tokenizer)
    else:
        is_same = sizes[0] == sizes[1]
    if not is_same or sizes[0] < sizes[1]:
        raise UserError(
            f"The teacher {source} has a different vocabulary from the student ({sizes[0]:,} and "
            f"{sizes[1]:,} tokens), so their distributions cannot be compared. Use a teacher with "
            "the same tokenizer, or write its replies with `generate` and train on them with `sft`."
        )
    if student.vision and student.vision.tokens != (teacher.vision and teacher.vision.tokens):
        raise UserError(
            f"The student reads an image as {student.vision.tokens} tokens, and the teacher "
            f"{source} does not. Use a teacher with the same model.image_tokens."
        )
    return teacher.eval().requires_grad_(False)

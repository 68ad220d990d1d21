"""The one loop. A task says what a step does, how it is judged, and what is saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from rwkv_rlhf.data.dataset import DatasetSplits
from rwkv_rlhf.data.examples import Example, Truncation, truncate
from rwkv_rlhf.data.schedule import BatchSchedule, MicroBatch
from rwkv_rlhf.errors import TrainingError
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.optim import lr_factor, peak_lr
from rwkv_rlhf.options.run import OptimOptions
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.ranks import MeanMetrics, any_rank, full_state_dict
from rwkv_rlhf.tasks.updates import Pass, Updater, optimizer_for, updater_for

Metrics = dict[str, float]

_MOST_SKIPS = 5  # in a row
_SKIPS_TO_FIND_A_LOSS_SCALE = 20


@dataclass(frozen=True)
class Plan:
    """What every task is given."""

    data: DatasetSplits
    order: BatchSchedule
    steps: int
    optim: OptimOptions
    clip: float


class Task(LightningModule, ABC):
    """One of Lightning's batches is one whole step, and the run is one of its epochs.

    So a checkpoint always lies between two steps, and `done` alone says where to go on.
    """

    model: nn.Module  # what goes to final/
    merit: ClassVar[tuple[str, int]]  # the metric that picks the best checkpoint, and its sign
    headline: ClassVar[tuple[str, ...]]  # the metrics on the progress bar
    # The attributes that a checkpoint holds. They are of plain types.
    remembered: tuple[str, ...] = ("done", "skipped", "skipped_in_a_row")

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.plan = plan
        self.tally = MeanMetrics()
        self.done = 0
        self.skipped = self.skipped_in_a_row = 0
        self.critic_lr = 0.0
        self.samples: list[dict[str, Any]] = []  # from the last step, for samples.jsonl

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device

    @property
    def backbone(self) -> Backbone:
        return next(each for each in self.model.modules() if isinstance(each, Backbone))

    @property
    def specimen(self) -> Example:
        """Short, as it also runs on the first rank's CPU."""
        return truncate(self.plan.data.train[0], Truncation(64))

    @abstractmethod
    def advance(self) -> None:
        """Makes step number `done`."""

    @abstractmethod
    def evaluate(self) -> Metrics:
        """The metrics on the validation data of all ranks."""

    @abstractmethod
    def write(self, folder: Path, weights: Weights) -> None:
        """Writes `model`, given its whole weights."""

    @abstractmethod
    def read(self, folder: Path) -> nn.Module:
        """Maps what `write` wrote, by the loader that a user's call goes through."""

    @abstractmethod
    def probe(self, model: Any) -> Tensor:
        """Some outputs of a model on fixed input, by which to compare two."""

    def begin(self) -> None:
        """Called with the model in place and as it started, before any checkpoint is loaded."""

    def weights(self, frozen: bool = True) -> Weights:
        """`model`'s state dict on the first rank's CPU. Other ranks get nothing."""
        self.updater.release()
        return full_state_dict(self.model, frozen)

    def verify(self) -> None:
        """Raises unless the model is fit to be saved as the result."""
        if not self.is_finite():
            raise TrainingError("The weights are not finite. Lower optim.lr.")

    def last_good(self) -> Weights | None:
        """After a failure, the newest weights that are known to be sound, as `weights`."""
        return self.weights() if self.is_finite() else None

    @torch.no_grad()
    def is_finite(self) -> bool:
        return not any_rank(not self.probe(self.model).isfinite().all(), self.device)

    def update(self, passes: Sequence[Pass]) -> None:
        plan = self.plan
        factor, lr = lr_factor(self.done, plan.steps, plan.optim), peak_lr(plan.optim)
        for group in self.updater.optimizer.param_groups:
            group["lr"] = (self.critic_lr if group["critic"] else lr) * factor * group["lr_scale"]
        norm = self.updater.update(passes)
        self.tally.add("train/lr", lr * factor)
        if math.isfinite(norm):
            self.tally.add("train/grad_norm", norm)
            self.skipped_in_a_row = 0
            return
        self.skipped += 1
        self.skipped_in_a_row += 1
        scaled = self.trainer.precision == "16-mixed"
        if self.skipped_in_a_row >= _MOST_SKIPS + scaled * _SKIPS_TO_FIND_A_LOSS_SCALE:
            raise TrainingError(
                f"The loss or its gradient was not finite in {self.skipped_in_a_row} updates in a "
                "row, and they were skipped. Lower optim.lr, or use a wider trainer.precision."
            )

    def most_tokens(self, example: Example) -> int:
        """How many the example can bring to a pass."""
        return example.num_tokens

    def split_microbatches(self, indices: Sequence[int], tokens: Sequence[int]) -> list[MicroBatch]:
        """This rank's passes over those indices."""
        return self.plan.order.split_microbatches(indices, tokens, self.global_rank)

    def train_dataloader(self) -> Sequence[int]:
        # With no step left, one idle batch still has Lightning call the closing hooks.
        return range(max(self.plan.steps - self.done, 1))

    def training_step(self, _: int) -> None:
        if self.done < self.plan.steps:
            self.advance()
            self.done += 1

    def configure_optimizers(self) -> Optimizer:
        return optimizer_for(self, self.plan.optim)

    @cached_property
    def updater(self) -> Updater:
        """Once the strategy has set the model up."""
        return updater_for(self, self.plan.clip)


class SupervisedTask(Task):
    """A step is one update on a batch of examples."""

    @abstractmethod
    def measure(self, examples: Sequence[Example], indices: Sequence[int]) -> dict[str, Tensor]:
        """`loss` and any other metrics, with an element for each term of the mean."""

    def terms(self, example: Example) -> int:
        """How many elements the example adds to `loss`."""
        return 1

    def advance(self) -> None:
        train = self.plan.data.train
        indices = self.plan.order.step(self.done, len(train))
        terms = sum(self.terms(train[index]) for index in indices)

        def run(share: MicroBatch) -> Tensor:
            measured = self.measure([train[index] for index in share.indices], share.indices)
            for name, values in measured.items() if share.counts else ():
                self.tally.add(f"train/{name}", values)
            return measured["loss"].sum() * (share.counts / terms)

        self.update([partial(run, share) for share in self.shares(train, indices)])

    def evaluate(self) -> Metrics:
        tally, val = MeanMetrics(), self.plan.data.val
        for indices in self.plan.order.sequential_batches(len(val)):
            for share in self.shares(val, indices):
                measured = self.measure([val[index] for index in share.indices], share.indices)
                for name, values in measured.items() if share.counts else ():
                    tally.add(f"val/{name}", values)
        return tally.read()

    def shares(self, examples: Sequence[Example], indices: Sequence[int]) -> list[MicroBatch]:
        return self.split_microbatches(
            indices, [self.most_tokens(examples[index]) for index in indices]
        )

"""The one loop. A task says what a step does, how it is judged, and what is saved."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from rwkv_rlhf.data.dataset import Dataset
from rwkv_rlhf.data.examples import Example
from rwkv_rlhf.data.order import Order
from rwkv_rlhf.errors import TrainingError
from rwkv_rlhf.optim import rate_factor
from rwkv_rlhf.options import OptimOptions
from rwkv_rlhf.storage.weights import Weights
from rwkv_rlhf.tasks.ranks import Tally
from rwkv_rlhf.tasks.updates import Pass, optimizer_for, update

Metrics = dict[str, float]

_MOST_SKIPS = 5  # in a row
_SKIPS_TO_FIND_A_LOSS_SCALE = 20


@dataclass(frozen=True)
class Plan:
    """What every task is given."""

    data: Dataset
    order: Order
    steps: int
    optim: OptimOptions
    clip: float


class Task(LightningModule, ABC):
    """One of Lightning's batches is one whole step, and the run is one of its epochs.

    So a checkpoint always lies between two steps, and `done` alone says where to go on.
    """

    model: nn.Module  # what goes to final/
    headline: ClassVar[tuple[str, ...]]  # the metrics on the progress bar

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.plan = plan
        self.tally = Tally()
        self.done = 0
        self.skipped = self._skipped_in_a_row = 0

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
        """Reads what `write` wrote, as a user would."""

    @abstractmethod
    def probe(self, model: Any) -> Tensor:
        """Some outputs of a model on fixed input, by which to compare two."""

    def update(self, passes: Sequence[Pass]) -> None:
        plan = self.plan
        lr = plan.optim.lr * rate_factor(self.done, plan.steps, plan.optim)
        norm = update(self, passes, lr, plan.clip)
        self.tally.add("train/lr", lr)
        if math.isfinite(norm):
            self.tally.add("train/grad_norm", norm)
            self._skipped_in_a_row = 0
            return
        self.skipped += 1
        self._skipped_in_a_row += 1
        scaled = self.trainer.precision == "16-mixed"
        if self._skipped_in_a_row >= _MOST_SKIPS + scaled * _SKIPS_TO_FIND_A_LOSS_SCALE:
            raise TrainingError(
                f"The loss or its gradient was not finite in {self._skipped_in_a_row} updates in a "
                "row, and they were skipped. Lower optim.lr, or use a wider trainer.precision."
            )

    def shares(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> list[tuple[list[Example], bool]]:
        """This rank's passes over the examples, and whether each counts."""
        tokens = [examples[index].tokens for index in indices]
        dealt = self.plan.order.deal(indices, tokens, self.global_rank)
        return [([examples[index] for index in share.indices], share.counts) for share in dealt]

    def validation_shares(self) -> Iterator[tuple[list[Example], bool]]:
        for indices in self.plan.order.sweep(len(self.plan.data.val)):
            yield from self.shares(self.plan.data.val, indices)

    def train_dataloader(self) -> Sequence[int]:
        # With no step left, one idle batch still has Lightning call the closing hooks.
        return range(max(self.plan.steps - self.done, 1))

    def training_step(self, _: int) -> None:
        if self.done < self.plan.steps:
            self.advance()
            self.done += 1

    def configure_optimizers(self) -> Optimizer:
        return optimizer_for(self, self.plan.optim)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        del checkpoint["loops"]
        checkpoint["task"] = {"done": self.done, "skipped": self.skipped}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.done, self.skipped = checkpoint["task"]["done"], checkpoint["task"]["skipped"]


class SupervisedTask(Task):
    """A step is one update on a batch of examples."""

    @abstractmethod
    def measure(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """`loss` and any other metrics, with an element for each term of the mean."""

    def terms(self, example: Example) -> int:
        """How many elements the example adds to `loss`."""
        return 1

    def advance(self) -> None:
        train = self.plan.data.train
        indices = self.plan.order.step(self.done, len(train))
        terms = sum(self.terms(train[index]) for index in indices)

        def run(examples: list[Example], counts: bool) -> Tensor:
            measured = self.measure(examples)
            for name, values in measured.items() if counts else ():
                self.tally.add(f"train/{name}", values)
            return measured["loss"].sum() * (counts / terms)

        self.update([partial(run, *share) for share in self.shares(train, indices)])

    def evaluate(self) -> Metrics:
        tally = Tally()
        for examples, counts in self.validation_shares():
            for name, values in self.measure(examples).items():
                tally.add(f"val/{name}", values if counts else values[:0])
        return tally.read()

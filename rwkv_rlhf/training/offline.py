"""The step of the methods that learn from a fixed data set."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.training.module import TrainingModule


class OfflineModule(TrainingModule):
    """A step is one optimizer update. The loss is a mean over all micro-batches and ranks."""

    @abstractmethod
    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        """`loss` and any other metrics, unreduced: an element for each term of their mean.

        `indices` are the examples' places in the training or the validation data.
        """

    def count_loss_terms(self, example: Example) -> int:
        """How many elements the example adds to `loss`."""
        return 1

    def microbatches_of(self, split: Sequence[Example], indices: Sequence[int]) -> list[MicroBatch]:
        """This rank's micro-batches of those examples of the training or validation data."""
        tokens = [self.max_example_tokens(split[index]) for index in indices]
        return self.split_microbatches(indices, tokens)

    def run_step(self, indices: list[int]) -> None:
        train = self.context.data.train
        num_terms = sum(self.count_loss_terms(train[index]) for index in indices)

        def closure(microbatch: MicroBatch) -> Tensor:
            return self._losses("train", train, microbatch).sum() * (
                microbatch.loss_weight / num_terms
            )

        microbatches = self.microbatches_of(train, indices)
        self.update_weights([partial(closure, microbatch) for microbatch in microbatches])

    def validate_batch(self, indices: list[int]) -> None:
        self.validate_on(self.context.data.val, indices)

    def validate_on(self, split: Sequence[Example], indices: list[int]) -> None:
        """Adds to `val_metrics` for those examples of the training or validation data."""
        for microbatch in self.microbatches_of(split, indices):
            self._losses("val", split, microbatch)

    def _losses(self, stage: str, split: Sequence[Example], microbatch: MicroBatch) -> Tensor:
        means = self.train_metrics if stage == "train" else self.val_metrics
        metrics = self.compute_loss(
            [split[index] for index in microbatch.indices], microbatch.indices
        )
        if not microbatch.is_padding:
            for name, values in metrics.items():
                means.add(f"{stage}/{name}", values)
        return metrics["loss"]

"""The base class of the methods that learn from a fixed dataset: SFT, DPO, KTO and `rm`."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.training.module import TrainingModule


class OfflineModule(TrainingModule):
    """The base class of the methods that learn from a fixed dataset.

    Each step is one optimizer update, and its loss is a mean over all micro-batches and ranks.
    """

    @abstractmethod
    def compute_loss(
        self, examples: Sequence[Example], indices: Sequence[int]
    ) -> dict[str, Tensor]:
        """Returns the unreduced `loss` and any other metrics for a micro-batch, by name.

        Each tensor has one element for each term of its mean, such as a token or an example.
        `indices` are the examples' positions in the training or validation data.
        """

    def count_loss_terms(self, example: Example) -> int:
        """Returns how many elements the example adds to the unreduced loss."""
        return 1

    def microbatches_of(self, split: Sequence[Example], indices: Sequence[int]) -> list[MicroBatch]:
        """Returns this rank's micro-batches of the examples at `indices` in `split`."""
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
        """Evaluates the examples at `indices` in `split`, and adds the results to `val_metrics`."""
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

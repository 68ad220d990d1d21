"""Everything about a run that is decided before its method's module is built."""

from dataclasses import dataclass

import torch

from rwkv_rlhf.data.dataset import DatasetSplits
from rwkv_rlhf.data.tokenized.batches import BatchPlan
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.training.setup.trainer import TrainerSetup


@dataclass(frozen=True)
class RunContext:
    """The resolved options, the data and the Trainer of one run."""

    method_name: str
    options: RunOptions
    data: DatasetSplits
    batch_plan: BatchPlan
    total_steps: int  # `planned_steps`, or fewer if a callback had stopped the resumed run
    planned_steps: int
    trainer_setup: TrainerSetup
    base_digest: str  # a hash of the starting weights, before any adapter is attached
    fills_steps: bool  # whether an epoch's last step is filled from the next epoch

    @property
    def device(self) -> torch.device:
        """The device on which this rank trains."""
        return self.trainer_setup.trainer.strategy.root_device

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in an epoch, of which the last may have fewer records."""
        return self.batch_plan.steps_per_epoch(len(self.data.train))

    @property
    def total_draws(self) -> int:
        """The number of records that the whole run trains on, counting every repeat."""
        batch_size = self.batch_plan.global_batch_size
        if self.fills_steps:
            return self.total_steps * batch_size
        epochs, steps = divmod(self.total_steps, self.steps_per_epoch)
        return epochs * len(self.data.train) + steps * batch_size

    @property
    def steps_between_validations(self) -> int:
        """`trainer.val_check_interval`, converted to steps."""
        interval = self.options.trainer.val_check_interval
        if isinstance(interval, int):
            return interval
        return max(round(interval * self.steps_per_epoch), 1)

    def step_indices(self, step: int) -> list[int]:
        """Returns the indices of the training examples that all ranks together use in `step`."""
        plan = self.batch_plan
        if self.data.mixture:
            return self.data.mixture.step_indices(step, plan.global_batch_size, plan.seed)
        if self.fills_steps:
            return plan.full_step_indices(step, len(self.data.train))
        return plan.step_indices(step, len(self.data.train))

    def is_logging_step(self, step: int) -> bool:
        """Returns whether the training metrics are logged once `step` steps are complete."""
        intervals = (self.options.trainer.log_every_n_steps, self.steps_between_validations)
        is_last = step >= self.total_steps or self.trainer_setup.trainer.should_stop
        return step == 1 or is_last or any(step % interval == 0 for interval in intervals)

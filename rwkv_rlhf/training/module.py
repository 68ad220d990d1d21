"""The LightningModule that every method builds on.

One Lightning batch is one whole step, with all its micro-batches and optimizer updates. A
checkpoint therefore always lies between two steps, and `completed_steps` alone says where to
resume.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rwkv_rlhf.data.schemas.kinds import DatasetKind
from rwkv_rlhf.data.tokenized.batches import MicroBatch
from rwkv_rlhf.data.tokenized.examples import Example, Truncation
from rwkv_rlhf.distributed import compat
from rwkv_rlhf.distributed.collectives import any_rank
from rwkv_rlhf.distributed.sharding import full_state_dict
from rwkv_rlhf.errors import TrainingError, without_stop_iteration
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.base import differs_from_base
from rwkv_rlhf.models.frozen import FrozenWeights, frozen_dtypes
from rwkv_rlhf.models.probe import probe_logits
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.optim import lr_factor, peak_lr
from rwkv_rlhf.optim.lightning import build_optimizer_for
from rwkv_rlhf.options.run import UNCUT_MAX_LENGTH, RunOptions
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.runs.logger import RunFolderLogger
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.custom_loss import CustomLoss
from rwkv_rlhf.training.loaders import prefetch_images, training_loader, validation_loader
from rwkv_rlhf.training.mean_metrics import MeanMetrics
from rwkv_rlhf.training.setup.memory import GenerationBytes
from rwkv_rlhf.training.setup.placement import use_frozen_training_layers
from rwkv_rlhf.training.setup.token_budget import Budget
from rwkv_rlhf.training.throughput import ThroughputMeter
from rwkv_rlhf.training.updaters import LossClosure, WeightUpdater, build_weight_updater
from rwkv_rlhf.training.validation import ValidationMetrics

_MAX_CONSECUTIVE_SKIPS = 5
_MAX_CONSECUTIVE_SKIPS_IN_FP16 = 25  # the loss scaler skips updates while it calibrates


class MonitoredMetric(NamedTuple):
    """The validation metric that picks the best checkpoint."""

    name: str
    mode: Literal["min", "max"]


class TrainingModule(LightningModule, ABC):
    """The base class of all training methods. Subclasses define `run_step` and `validate_batch`."""

    dataset_kind: ClassVar[DatasetKind]
    monitor: ClassVar[MonitoredMetric]  # the default of `checkpoint.monitor`
    val_metric_names: Sequence[str] = ("loss",)  # all that validation logs, without `val/`
    progress_bar_metrics: ClassVar[Sequence[str]]
    summary_labels: ClassVar[Mapping[str, str]]  # the metrics in the closing table
    custom_loss_arguments: ClassVar[Sequence[str]] = ()  # what the option `loss` may ask for
    trains_policy: ClassVar[bool] = True  # if true, the base cannot be a reward model
    budget: Budget  # chosen once the ranks have met

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.context = context
        self.options: RunOptions = context.options
        self.model: Backbone | RewardModel = backbone  # the model that is saved to final/
        spec = self.options.loss
        self.custom_loss = CustomLoss(spec, self.custom_loss_arguments) if spec else None
        self.train_metrics, self.val_metrics = MeanMetrics(), ValidationMetrics(context)
        self.completed_steps = self.skipped_updates = self.consecutive_skipped_updates = 0
        self.throughput = ThroughputMeter()
        self.validated_metrics: Metrics = {}  # the last validation; cleared by the next step
        self.samples_to_log: list[dict[str, Any]] = []  # the last step's, for samples.jsonl
        self._start_time = time.perf_counter()
        self._last_logged_step = -1

    # Hooks that subclasses override

    @classmethod
    def specialize(cls, options: Any) -> tuple[type["TrainingModule"], dict[str, Any]]:
        """Returns the module class for this run, and the values of the options that choose it."""
        return cls, {}

    @classmethod
    def dataset_kind_for(cls, options: Any) -> DatasetKind:
        """Returns the kind of dataset that the method reads with these options."""
        return cls.dataset_kind

    @classmethod
    def default_max_length(cls, options: Any, can_cut: bool) -> int | None:
        """Returns the default of `data.max_length`. A run that can cut its batches needs none."""
        return None if can_cut else UNCUT_MAX_LENGTH

    @classmethod
    def truncation(cls, options: Any) -> Truncation:
        """Returns the rule for truncating records that are too long."""
        return Truncation(options.data.max_length, keep_eos=False)

    @classmethod
    def prepare_chat_format(cls, options: Any, chat_format: ChatFormat) -> ChatFormat:
        """Returns the chat format with which to tokenise the data, adjusted for the method."""
        return chat_format

    @abstractmethod
    def run_step(self, indices: list[int]) -> None:
        """Trains one step by calling `update_weights`. `indices` is the batch of all ranks."""

    @abstractmethod
    def validate_batch(self, indices: list[int]) -> None:
        """Adds one validation batch to `val_metrics`. `indices` is the batch of all ranks."""

    def derive_val_metrics(self, means: Metrics) -> Metrics:
        """Returns the means in `val_metrics` with the metrics that are functions of them.

        It is also called for each source of validation data, so it must not change any state.
        """
        return means

    def compute_val_metrics(self) -> Metrics:
        """Returns the metrics of all validation data together, and resets their means."""
        return self.derive_val_metrics(self.val_metrics.compute_and_reset())

    def max_example_tokens(self, example: Example) -> int:
        """Returns the most tokens that the example can add to a micro-batch."""
        return example.num_tokens

    def prepare_models(self) -> None:
        """Chooses how the frozen weights will be held, before any is moved to the device."""
        setup = self.context.trainer_setup
        use_frozen_training_layers(self, self.options, setup)
        dtypes = frozen_dtypes(self.model, setup.compute_dtype)
        self._frozen_weights = FrozenWeights(self.model, setup.weight_dtype, dtypes)

    def place_frozen_models(self) -> Sequence[nn.Module]:
        """Moves to the device, and returns, the models that are not submodules, such as rewards."""
        return ()

    def generation_bytes(self) -> GenerationBytes:
        """Returns the device memory that generation takes, if the method generates."""
        return GenerationBytes()

    def prepare_reference(self) -> None:
        """Precomputes the reference model's outputs, if the method needs them.

        It is called while the untrained model is on its device, before any checkpoint is loaded.
        """

    def group_peak_lr(self, group: Mapping[str, Any]) -> float:
        """Returns an optimizer parameter group's peak learning rate, before its `lr_scale`."""
        return peak_lr(self.options.optim)

    def fixed_on_resume(self) -> dict[str, Any]:
        """Returns the method's settings that a resumed run may not change.

        Checkpoints store the keys, so they must not be renamed.
        """
        return {}

    def monitor_settings(self) -> list[Any]:
        """Returns the settings that affect the monitored metric, besides weights and data."""
        return []

    def training_state(self) -> dict[str, Any]:
        """Returns the non-tensor state for a checkpoint, as JSON values.

        Checkpoints store the keys, so they must not be renamed.
        """
        return {
            "done": self.completed_steps,
            "skipped": self.skipped_updates,
            "skipped_in_a_row": self.consecutive_skipped_updates,
        }

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        """Restores what `training_state` returned. Raises KeyError if a key is missing."""
        self.completed_steps = state["done"]
        self.skipped_updates = state["skipped"]
        self.consecutive_skipped_updates = state["skipped_in_a_row"]

    def probe_outputs(self, model: Any) -> Tensor:
        """Returns a model's outputs on a fixed input, for comparing models and finding NaNs."""
        return probe_logits(model)

    def on_stop_signal(self) -> None:
        """Reacts to SIGTERM or SIGINT, from within the signal handler.

        The run saves and stops once the current step has ended.
        """

    def finish_training(self) -> None:
        """Runs on all ranks after the last step, without gradients, before the model is saved."""

    def check_final_model(self) -> None:
        """Raises TrainingError if the trained model is too broken to be saved as `final/`."""
        self.check_finite()

    def last_good_weights(self) -> Mapping[str, Tensor] | None:
        """Returns the newest weights that are known to be valid after a failure, or None.

        Like `gather_weights`, it returns the tensors on rank 0 only.
        """
        return self.gather_weights() if self._has_finite_outputs() else None

    def summary_table(self, history: Sequence[Metrics]) -> list[Sequence[object]]:
        """Returns the header and rows of the closing summary, from the run's logged metrics."""
        last = {name: value for row in history for name, value in row.items()}
        rows = [(label, last[name]) for name, label in self.summary_labels.items() if name in last]
        return [("Result", "Value"), *rows]

    def closing_warnings(self, history: Sequence[Metrics]) -> list[str]:
        """Returns what the user must know before trusting the result, from the logged rows."""
        return []

    # Helpers for subclasses

    @property
    def device(self) -> torch.device:
        return self.context.device

    @property
    def backbone(self) -> Backbone:
        """The language model that is being trained, without any reward head."""
        return next(module for module in self.model.modules() if isinstance(module, Backbone))

    @property
    def backbones(self) -> list[Backbone]:
        """All language models in this module: the trained one, and any reference or critic."""
        return [module for module in self.modules() if isinstance(module, Backbone)]

    @cached_property
    def weight_updater(self) -> WeightUpdater:
        """The run's `WeightUpdater`. Use it only after the strategy has set up the model."""
        return build_weight_updater(self.trainer, self.options.trainer.gradient_clip_val or 0.0)

    def to_device(self, values: Tensor | Sequence[Any]) -> Tensor:
        """Copies values to the device as an fp32 tensor, without synchronising with the device."""
        return torch.as_tensor(values, dtype=torch.float32).to(self.device, non_blocking=True)

    def split_microbatches(self, indices: Sequence[int], tokens: Sequence[int]) -> list[MicroBatch]:
        """Returns this rank's micro-batches of the examples. `tokens` holds their token counts."""
        return self.context.batch_plan.split_microbatches(indices, tokens, self.global_rank)

    def update_weights(
        self, closures: Sequence[LossClosure], before_step: Callable[[], None] | None = None
    ) -> None:
        """Makes one optimizer update, from one loss closure for each micro-batch.

        The update is skipped if the gradient is not finite, and too many skips in a row raise
        TrainingError. `before_step` is called once the gradient is known, before weights change.
        """
        grad_norm = self.weight_updater.update(closures, before_step)
        self.train_metrics.add("train/lr", peak_lr(self.options.optim) * self._lr_factor())
        if math.isfinite(grad_norm):
            self.train_metrics.add("train/grad_norm", grad_norm)
            self.consecutive_skipped_updates = 0
            return
        self.skipped_updates += 1
        self.consecutive_skipped_updates += 1
        in_fp16 = self.trainer.precision == "16-mixed"
        limit = _MAX_CONSECUTIVE_SKIPS_IN_FP16 if in_fp16 else _MAX_CONSECUTIVE_SKIPS
        if self.consecutive_skipped_updates >= limit:
            raise TrainingError(
                f"The loss or its gradient was not finite in {limit} updates in a row, and they "
                "were skipped. Lower optim.lr, or use a wider trainer.precision."
            )

    def gather_weights(self, with_base: bool = True) -> Mapping[str, Tensor]:
        """Gathers `model`'s state dict on rank 0's CPU, from any fp32 master weights.

        All ranks must call it together, and only rank 0 receives the tensors. Without `with_base`,
        it leaves out what an adapter's base holds.
        """
        self.weight_updater.release_gathered_weights()
        include = None if with_base else differs_from_base
        gathered = full_state_dict(self.model, include, from_master_weights=True)
        return self._frozen_weights.restore(gathered)

    def check_finite(self) -> None:
        """Raises TrainingError on all ranks if the model's outputs contain NaN or infinity."""
        if not self._has_finite_outputs():
            raise TrainingError("The weights are not finite. Lower optim.lr.")

    def finish_validation(self) -> Metrics:
        """Returns the overall and per-source metrics of the validation that has just ended."""
        overall, derive = self.compute_val_metrics(), self.derive_val_metrics
        return overall | self.val_metrics.compute_sources_and_reset(overall, derive)

    def start_clock(self, elapsed_seconds: float) -> None:
        """Starts the `seconds` metric at `elapsed_seconds`, so that a resumed run continues it."""
        self._start_time = time.perf_counter() - elapsed_seconds

    def longest_example_tokens(self) -> int:
        """Returns the size of the largest example, which is the smallest possible micro-batch."""
        data = self.context.data
        return max(map(self.max_example_tokens, chain(data.train, data.val)))

    # Lightning's hooks

    def configure_optimizers(self) -> Optimizer:
        return build_optimizer_for(self, self.options.optim)

    def train_dataloader(self) -> DataLoader[Any]:
        return training_loader(self.context, self.completed_steps)

    def val_dataloader(self) -> DataLoader[Any]:
        return validation_loader(self.context)

    def on_train_start(self) -> None:
        self._set_learning_rates()

    def on_before_batch_transfer(self, batch: Tensor, dataloader_idx: int) -> Tensor:
        # This is a step's first hook. Lightning's own interval would skip the logs of the first
        # step and of validated steps.
        due = self.context.is_logging_step(self.completed_steps + 1)
        compat.set_log_interval(self.trainer, 1 if due else self.options.trainer.log_every_n_steps)
        return batch

    def training_step(self, batch: Tensor) -> None:
        """Runs one whole step. `batch` holds the example indices of all ranks."""
        if len(batch):
            if vision := self.backbone.vision:
                steps = range(self.completed_steps, self.context.total_steps)[:2]
                upcoming = map(self.context.step_indices, steps)
                prefetch_images(vision, self.context, upcoming, self.max_example_tokens)
            with self.throughput.measure():
                without_stop_iteration(self.run_step)(batch.tolist())
            self.completed_steps, self.validated_metrics = self.completed_steps + 1, {}
            compat.set_global_step(self.trainer, self.completed_steps)
            self._set_learning_rates()
        if self.completed_steps >= self.context.total_steps:
            self.trainer.should_stop = True  # this makes Lightning validate once more
        compat.clear_logged_metrics(self.trainer, "training_step")
        self._log_train_metrics_if_due()

    def on_train_batch_end(self, *_: Any) -> None:
        self._log_train_metrics_if_due()  # a callback may just have made this step the last

    def validation_step(self, batch: Tensor) -> None:
        for indices in self.val_metrics.each_source(batch.tolist()):
            without_stop_iteration(self.validate_batch)(indices)

    def on_validation_epoch_end(self) -> None:
        self.validated_metrics = self.finish_validation()
        self._log_metrics(self.validated_metrics)

    def _lr_factor(self) -> float:
        return lr_factor(self.completed_steps, self.context.total_steps, self.options.optim)

    def _set_learning_rates(self) -> None:
        """Sets the next step's learning rates now, so that callbacks see them before it starts."""
        for group in self.weight_updater.optimizer.param_groups:
            group["lr"] = self.group_peak_lr(group) * self._lr_factor() * group["lr_scale"]

    def _log_train_metrics_if_due(self) -> None:
        step = self.completed_steps
        if step == self._last_logged_step or not self.context.is_logging_step(step):
            return
        self._last_logged_step = step
        progress = {
            "epoch": step / self.context.steps_per_epoch,
            "seconds": round(time.perf_counter() - self._start_time, 2),
        }
        means = self.train_metrics.compute_and_reset()
        means |= self.throughput.compute_and_reset(self.context.trainer_setup)
        self._log_metrics(progress | means | {"train/skipped": self.skipped_updates})
        for logger in self.loggers:
            if isinstance(logger, RunFolderLogger):
                logger.log_samples(self.samples_to_log, step)

    def _log_metrics(self, metrics: Metrics) -> None:
        # Without `step`, loggers would count from 0, and so disagree with the checkpoints' names.
        for name, value in (metrics | {"step": self.completed_steps}).items():
            exact = torch.tensor(value, dtype=torch.float64)
            self.log(name, exact, prog_bar=name in self.progress_bar_metrics, batch_size=1)

    @torch.no_grad()
    def _has_finite_outputs(self) -> bool:
        with self.trainer.precision_plugin.val_step_context():
            return not any_rank(not self.probe_outputs(self.model).isfinite().all(), self.device)

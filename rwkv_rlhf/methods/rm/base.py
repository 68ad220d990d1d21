"""The base class for training a reward model on preferences, ratings or step labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from rwkv_rlhf import console
from rwkv_rlhf.data.tokenized.examples import Example, Truncation, images_of, truncate
from rwkv_rlhf.methods.rm.model import base_settings, build_reward_model
from rwkv_rlhf.methods.rm.options import RewardRunOptions
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.reward.inputs import example_sequences
from rwkv_rlhf.models.reward.model import RewardModel
from rwkv_rlhf.models.reward.readouts import Readout
from rwkv_rlhf.runs.history import Metrics
from rwkv_rlhf.text import ChatFormat
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.offline import OfflineModule

_RECORDS_FOR_STATISTICS = 1000


class RewardModuleBase(OfflineModule):
    """The base class of the modules that train a reward model.

    Each validation also measures the mean and standard deviation that normalise the rewards, so in
    validation `compute_loss` must return `reward` and `squared_reward`. A run without validation
    data measures them on training data, after its last step.
    """

    model: RewardModel
    options: RewardRunOptions
    trains_policy = False

    def __init__(self, context: RunContext, backbone: Backbone) -> None:
        super().__init__(context, backbone)
        self.model = build_reward_model(self.options, backbone, self.build_readout())
        # Training invalidates the base model's normalisation, and no validation will update it.
        if context.total_steps and not context.data.val:
            self.model.offset, self.model.scale, self.model.temperature = 0.0, 1.0, 1.0
            self.model.head_offsets = [0.0] * self.model.args.heads

    def build_readout(self) -> Readout:
        """Returns the `Readout`, which converts the reward head's raw outputs into rewards."""
        return Readout()

    @classmethod
    def default_max_length(cls, options: RewardRunOptions, can_cut: bool) -> int | None:
        is_padded = (options.rm.padding or base_settings(options).get("padding")) == "embed"
        return super().default_max_length(options, can_cut and not is_padded)

    @classmethod
    def truncation(cls, options: RewardRunOptions) -> Truncation:
        return Truncation(options.data.max_length, keep_eos=True)

    @classmethod
    def prepare_chat_format(cls, options: RewardRunOptions, chat_format: ChatFormat) -> ChatFormat:
        return replace(chat_format, step_separator="")

    def compute_val_metrics(self) -> Metrics:
        metrics = super().compute_val_metrics()
        mean = metrics["val/reward"]
        std = math.sqrt(max(metrics.pop("val/squared_reward") - mean**2, 0))
        self.model.offset, self.model.scale = mean, std or 1.0
        return metrics | {"val/reward_std": std}

    def finish_training(self) -> None:
        train = self.context.data.train
        if self.context.data.val or not self.context.total_steps:
            return
        sample = range(0, len(train), math.ceil(len(train) / _RECORDS_FOR_STATISTICS))
        self.eval()
        for places in self.context.batch_plan.sequential_batches(len(sample)):
            self.validate_on(train, [sample[place] for place in places])
        self.compute_val_metrics()
        self.train()
        console.info(
            "There is no validation data, so the mean and standard deviation that normalise the "
            f"scores are those of {len(sample):,} training records."
        )

    def max_example_tokens(self, example: Example) -> int:
        padded = (self.model.args.max_length or 0) - len(example.prompt)
        return len(example.prompt) + sum(
            max(len(response), padded) for response in example.responses
        )

    def fixed_on_resume(self) -> dict[str, Any]:
        return {"rm.padding": self.model.args.padding, "rm.heads": self.model.args.heads}

    def training_state(self) -> dict[str, Any]:
        normalization = [self.model.offset, self.model.scale, *self.model.head_offsets]
        own = {"normalisation": normalization, "temperature": self.model.temperature}
        return super().training_state() | own

    def load_training_state(self, state: Mapping[str, Any]) -> None:
        super().load_training_state(state)
        self.model.offset, self.model.scale, *self.model.head_offsets = state["normalisation"]
        self.model.temperature = state.get("temperature", 1.0)

    def probe_outputs(self, model: RewardModel) -> Tensor:
        first = self.context.data.train[0]  # shortened, since the probe also runs on a CPU
        prompt, *responses = (
            tokens[tokens[:, 0] >= 0] for tokens in (first.prompt, *first.responses)
        )
        short = truncate(first._replace(prompt=prompt, responses=tuple(responses)), Truncation(64))
        return head_outputs(model, [short._replace(responses=short.responses[:4])])


def head_outputs(model: RewardModel, examples: Sequence[Example]) -> Tensor:
    """Runs the reward model on the examples, and returns its head's raw outputs.

    The shape is [responses, outputs], or [steps, 1] for a process reward model.
    """
    groups = [example_sequences(example, model.args) for example in examples]
    batch, ends = model.pack(groups, images_of(examples))
    return model.head_outputs(batch, batch.loss_positions if model.reads_steps else ends)

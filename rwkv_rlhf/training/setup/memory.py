"""Estimates the device memory that one rank needs, from the models' sizes and the options."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.frozen import frozen_dtypes, held_bytes
from rwkv_rlhf.models.heads import rows_per_chunk
from rwkv_rlhf.models.parameters import Dtypes
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.optim.factory import ADAMW_8BIT
from rwkv_rlhf.training.setup.trainer import TrainerSetup

# The activations that a block saves for each token in eager mode, by RWKV version (0 is a
# transformer): vectors of the model's width, those of them in fp32, and vectors of the FFN's width.
_SAVED_VECTORS = {4: (16, 0, 2), 5: (22, 0, 2), 6: (33, 3, 2), 7: (33, 3, 2), 0: (15, 4, 4)}
_SAVED_FRACTION = {None: 1, "lora": 0.86, "state": 0.58}  # a frozen weight needs no input saved
# An optimizer's state for each parameter, in units of fp32. Any other optimizer counts as Adam.
_OPTIMIZER_FLOATS = {"sgd": 0, "lomo": 0, "adalomo": 0, ADAMW_8BIT: 0.51}
MAX_LAST_GOOD_BYTES = 2**29  # of trainable weights that are copied to the host in every iteration
_STATES_AT_THE_CUTS = 3  # copies that a pass holds
_TOKENS_IN_A_SEGMENT = 256  # assumed, unless the data's segments are known to be shorter


@dataclass(frozen=True)
class MemoryLayout:
    """How a run spreads its weights, gradients and optimizer state over the ranks."""

    world_size: int = 1
    zero_stage: int = 0  # 1 shards the optimizer state, 2 also gradients, 3 also weights
    optimizer: str = "adamw"
    bytes_per_weight: int = 4  # of a trainable weight
    master_weights: bool = False  # DeepSpeed's own fp32 copy
    offload_optimizer: bool = False
    offload_weights: bool = False


class GenerationBytes(NamedTuple):
    """The device memory that generation takes."""

    resident: float = 0  # the decoding slots and any copy of the weights, also during updates
    prefill: float = 0  # the prompts' states, which are freed before an update


class RunModels(NamedTuple):
    """All that a run puts on a device. Only the shapes of the weights are read."""

    placed: nn.Module  # holds the models that the strategy places: policy, reference and critic
    language_head: nn.Linear | None  # the policy's, if the loss reads it
    other_bytes: Sequence[float] = ()  # the size of each reward model or teacher
    others_are_offloaded: bool = False  # whether each of those is only there while it scores
    generation_bytes: GenerationBytes = GenerationBytes()
    keeps_last_good: bool = False  # whether a copy of the trainable weights is kept, if it is small
    tokens_per_segment: float = math.inf  # the data's mean


@dataclass(frozen=True)
class MemoryEstimate:
    """One rank's memory, in bytes, at the peak of a step that accumulates gradients."""

    resident: dict[str, float]  # what stays on the device for the whole run, by part
    per_pass: float  # autocast's copies of the weights, and the states at a chunk's cuts
    head: float  # while the language head's backward pass runs
    kept_per_token: float
    block_per_token: float  # while a block's backward pass runs
    between_updates: float = 0  # prefill's states, and an offloaded reward model while it scores

    @property
    def model_state(self) -> float:
        """The memory that stays on the device for the whole run."""
        return sum(self.resident.values())

    def microbatch(self, tokens: int) -> float:
        """Returns the memory that a pass of that many tokens needs beyond `model_state`."""
        transient = max(self.head, self.block_per_token * tokens)
        return max(self.per_pass + self.kept_per_token * tokens + transient, self.between_updates)

    def total(self, tokens: int) -> float:
        """Returns the peak memory if no pass holds more than that many tokens."""
        return self.model_state + self.microbatch(tokens)

    def tokens_within(self, capacity: float) -> int:
        """Returns the most tokens in a pass that fit in `capacity`, or a number below 1 if none."""
        spare = capacity - self.model_state - self.per_pass
        beside_head = (spare - self.head) / self.kept_per_token
        return int(min(beside_head, spare / (self.kept_per_token + self.block_per_token)))


def estimate_memory(
    models: RunModels, setup: TrainerSetup, optimizer: str, checkpointing: bool, on_cpu: bool
) -> MemoryEstimate:
    """Estimates one rank's memory. Call it before the weights are placed or sharded."""
    dtypes = frozen_dtypes(models.placed, setup.compute_dtype)
    sizes = held_bytes(models.placed, setup.weight_dtype, dtypes)
    frozen = sum(size for weight, size in sizes.items() if not weight.requires_grad)
    largest = max(weight.numel() for weight in sizes)
    layout = memory_layout(setup, optimizer)
    resident = model_state_bytes(count_trainable(models.placed), frozen, largest, layout)
    resident["generation"] = models.generation_bytes.resident
    resident["reward models and teacher"] = (
        0 if models.others_are_offloaded else sum(models.other_bytes)
    )
    trainable_bytes = count_trainable(models.placed) * setup.weight_dtype.itemsize
    if on_cpu and models.keeps_last_good and trainable_bytes <= MAX_LAST_GOOD_BYTES:
        resident["last good weights"] = trainable_bytes  # a GPU's run keeps them on the host
    backbones = (x for x in models.placed.modules() if isinstance(x, Backbone))
    trained = [model for model in backbones if count_trainable(model)]
    kept, block = zip(*(_activation_bytes(x, setup, checkpointing) for x in trained), strict=True)
    states = sum(model.architecture.state_bytes for model in trained if model.has_fixed_state)
    copies = sum(_autocast_copy_bytes(model, setup, dtypes, checkpointing) for model in trained)
    head, segment = models.language_head, min(models.tokens_per_segment, _TOKENS_IN_A_SEGMENT)
    # Each segment has an initial and a final state. A checkpointed block recomputes the first.
    states_of_a_segment = 1 if checkpointing else 2
    offloaded = max(models.other_bytes, default=0) if models.others_are_offloaded else 0
    return MemoryEstimate(
        resident,
        copies + _STATES_AT_THE_CUTS * states,
        _head_bytes(head.weight, setup, on_cpu) if head else 0,
        sum(kept) + states_of_a_segment * states / segment,
        max(block),
        models.generation_bytes.prefill + offloaded,
    )


def count_trainable(model: nn.Module) -> int:
    """Returns the number of elements in the parameters that require a gradient."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def memory_layout(setup: TrainerSetup, optimizer: str) -> MemoryLayout:
    """Returns the layout of a run with that Trainer and that `optim.name`."""
    deepspeed = setup.deepspeed
    return MemoryLayout(
        setup.trainer.world_size,
        setup.zero_stage,
        optimizer,
        setup.weight_dtype.itemsize,
        master_weights=deepspeed is not None and optimizer not in FUSED_BACKWARD_OPTIMIZERS,
        offload_optimizer=bool(deepspeed and deepspeed.offloads("optimizer")),
        offload_weights=bool(deepspeed and deepspeed.offloads("param")),
    )


def model_state_bytes(
    trainable: int, frozen_bytes: int, largest: int, layout: MemoryLayout
) -> dict[str, float]:
    """Returns one rank's bytes of frozen and trainable weights, gradients and optimizer state.

    `trainable` counts elements, and `largest` those of the largest tensor.
    """

    def shard_fraction(stage: int) -> float:
        return 1 / layout.world_size if layout.zero_stage >= stage else 1

    on_device = 0 if layout.offload_weights else shard_fraction(3)
    weights = trainable * layout.bytes_per_weight * on_device
    if layout.zero_stage == 3:  # the largest tensor, while it is gathered
        weights += 2 * largest * layout.bytes_per_weight
    floats = _OPTIMIZER_FLOATS.get(layout.optimizer, 2)
    per_weight = 4 * (floats + 2) if layout.master_weights else floats * layout.bytes_per_weight
    state = trainable * per_weight * shard_fraction(1)
    gradients = trainable * layout.bytes_per_weight * shard_fraction(2)
    if layout.optimizer.endswith("lomo"):
        gradients = min(largest, trainable) * (6 if layout.bytes_per_weight == 2 else 4)
    elif layout.offload_optimizer:
        gradients = state = 0
    elif layout.world_size > 1 and not layout.zero_stage:  # DDP's buckets hold a copy
        gradients *= 2
    return {
        "frozen weights": frozen_bytes * on_device,
        "trainable weights": weights,
        "gradients": gradients,
        "optimizer": state,
    }


def _activation_bytes(
    model: Backbone, setup: TrainerSetup, checkpointing: bool
) -> tuple[float, float]:
    """Returns the bytes that all blocks save per token, and those that one backward pass adds."""
    shape, adapter = model.architecture, model.adapter.kind if model.adapter else None
    value, residual = setup.compute_dtype.itemsize, setup.weight_dtype.itemsize
    vectors, in_fp32, ffn_vectors = _SAVED_VECTORS[shape.version]
    block: float = shape.width * (vectors * value + in_fp32 * (4 - value) + 4 * (residual - value))
    block = (block + shape.ffn_width * ffn_vectors * value) * _SAVED_FRACTION[adapter]
    in_flight = shape.width * (5 * value + 10)  # the gradients within one block
    if adapter == "lora":  # peft casts a layer's input to the dtype of its own weights
        in_flight += 2 * shape.ffn_width * (residual - value)
    if checkpointing:
        return shape.layers * shape.width * residual, block + in_flight
    return shape.layers * block, in_flight


def _autocast_copy_bytes(
    model: Backbone, setup: TrainerSetup, dtypes: Dtypes, checkpointing: bool
) -> float:
    if setup.compute_dtype == setup.weight_dtype:
        return 0
    kept = model.blocks[:1] if checkpointing else model.blocks
    cast = sum(weight.numel() for weight in kept.parameters() if weight not in dtypes)
    return cast * setup.compute_dtype.itemsize


def _head_bytes(weight: Tensor, setup: TrainerSetup, on_cpu: bool) -> float:
    """Returns the peak of the head's backward pass: a chunk of logits, and any weight gradient."""
    value, rows = setup.compute_dtype.itemsize, rows_per_chunk(len(weight), on_cpu)
    per_weight = 4 + setup.weight_dtype.itemsize if weight.requires_grad else 0
    return rows * len(weight) * (2 * value + 4) + weight.numel() * per_weight

"""Estimates the device memory that one rank needs, from the model's sizes and the strategy."""

from dataclasses import dataclass

from torch import Tensor, nn

from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.heads import rows_per_chunk
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.setup.trainer import TrainerSetup

# The activations that a block saves per token in eager mode, by RWKV version (0 is a transformer):
# vectors of the model's width, how many of those stay in fp32, and vectors of the FFN's width.
_SAVED_VECTORS = {4: (16, 0, 2), 5: (22, 0, 2), 6: (33, 3, 2), 7: (33, 3, 2), 0: (15, 4, 4)}
_SAVED_FRACTION = {None: 1, "lora": 0.86, "state": 0.58}  # frozen layers save no inputs
_OPTIMIZER_FLOATS = {"sgd": 0, "lomo": 0, "adalomo": 0}  # for each parameter; others count as Adam


@dataclass(frozen=True)
class MemoryLayout:
    """How a run spreads its weights, gradients and optimizer state over the ranks."""

    world_size: int = 1
    zero_stage: int = 0  # 1 shards the optimizer state, 2 also gradients, 3 also weights
    optimizer: str = "adamw"
    bytes_per_weight: int = 4
    master_weights: bool = False  # DeepSpeed's own fp32 copy
    offload_optimizer: bool = False
    offload_weights: bool = False


@dataclass(frozen=True)
class MemoryEstimate:
    """A rank's estimated device memory in bytes, at the peak of a step with accumulation."""

    model_state: float  # weights, gradients, optimizer state, and what generation keeps
    weight_copies: float  # autocast's low-precision copies of the weights
    head: float  # while the language head's backward pass runs
    kept_per_token: float
    block_per_token: float  # while a block's backward pass runs

    def microbatch(self, tokens: int) -> float:
        """Returns the bytes that a micro-batch of `tokens` tokens needs, besides `model_state`."""
        transient = max(self.head, self.block_per_token * tokens)
        return self.weight_copies + self.kept_per_token * tokens + transient

    def total(self, tokens: int) -> float:
        """Returns the peak bytes of the model's state plus a micro-batch of `tokens` tokens."""
        return self.model_state + self.microbatch(tokens)

    def tokens_within(self, capacity: float) -> int:
        """Returns the most tokens in a micro-batch that fit in `capacity` bytes.

        The result is negative if even the model does not fit.
        """
        spare = capacity - self.model_state - self.weight_copies
        beside_head = (spare - self.head) / self.kept_per_token
        return int(min(beside_head, spare / (self.kept_per_token + self.block_per_token)))


def estimate_memory(
    context: RunContext, models: nn.Module, language_head: nn.Linear | None, generation_bytes: int
) -> MemoryEstimate:
    """Estimates one rank's peak device memory during a training step.

    `models` holds the models that the strategy places, so frozen reward models are not counted.
    """
    setup, adapter = context.trainer_setup, context.options.adapter.kind
    sizes, trainable = [weight.numel() for weight in models.parameters()], count_trainable(models)
    layout = memory_layout(setup, context.options.optim.name)
    state = model_state_bytes(trainable, sum(sizes) - trainable, max(sizes), layout)
    trained = [x for x in models.modules() if isinstance(x, Backbone) and count_trainable(x)]
    kept, block = zip(*(_activation_bytes(model, setup, adapter) for model in trained), strict=True)
    copies = sum(_autocast_copy_bytes(model, setup) for model in trained)
    head = _head_bytes(language_head.weight, setup) if language_head else 0
    return MemoryEstimate(state + generation_bytes, copies, head, sum(kept), max(block))


def count_trainable(model: nn.Module) -> int:
    """Returns the total number of elements in the parameters that require gradients."""
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def memory_layout(setup: TrainerSetup, optimizer: str) -> MemoryLayout:
    """Returns how a run shards and offloads its state. `optimizer` is the value of `optim.name`."""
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


def model_state_bytes(trainable: int, frozen: int, largest: int, layout: MemoryLayout) -> float:
    """Returns the bytes of weights, gradients and optimizer state on one rank's device.

    `trainable` and `frozen` are parameter counts, and `largest` is the number of elements in the
    largest tensor.
    """

    def shard_fraction(stage: int) -> float:
        return 1 / layout.world_size if layout.zero_stage >= stage else 1

    weights = (trainable + frozen) * layout.bytes_per_weight * shard_fraction(3)
    if layout.offload_weights:
        weights = 0
    if layout.zero_stage == 3:  # the largest tensor, while it is gathered
        weights += 2 * largest * layout.bytes_per_weight
    if layout.optimizer.endswith("lomo"):
        return weights + min(largest, trainable) * (6 if layout.bytes_per_weight == 2 else 4)
    if layout.offload_optimizer:
        return weights
    floats = _OPTIMIZER_FLOATS.get(layout.optimizer, 2)
    state = 4 * (floats + 2) if layout.master_weights else floats * layout.bytes_per_weight
    gradients = layout.bytes_per_weight * shard_fraction(2)
    if layout.world_size > 1 and not layout.zero_stage:  # DDP's buckets hold a copy
        gradients *= 2
    return weights + trainable * (gradients + state * shard_fraction(1))


def _activation_bytes(
    model: Backbone, setup: TrainerSetup, adapter: str | None
) -> tuple[float, float]:
    """Returns two estimates of activation memory, in bytes per token.

    The first is what all blocks save for the backward pass. The second is the extra memory that one
    block needs while its backward pass runs.
    """
    shape, value, residual = (
        model.architecture,
        setup.compute_dtype.itemsize,
        setup.weight_dtype.itemsize,
    )
    vectors, in_fp32, ffn_vectors = _SAVED_VECTORS[shape.version]
    block: float = shape.width * (vectors * value + in_fp32 * (4 - value) + 4 * (residual - value))
    block = (block + shape.ffn_width * ffn_vectors * value) * _SAVED_FRACTION[adapter]
    in_flight = shape.width * (5 * value + 10)  # the gradients within one block
    if adapter == "lora":  # peft casts a layer's input to the dtype of its own weights
        in_flight += 2 * shape.ffn_width * (residual - value)
    if model.activation_checkpointing:
        return shape.layers * shape.width * residual, block + in_flight
    return shape.layers * block, in_flight


def _autocast_copy_bytes(model: Backbone, setup: TrainerSetup) -> float:
    if setup.compute_dtype == setup.weight_dtype:
        return 0
    kept = model.blocks[:1] if model.activation_checkpointing else model.blocks
    return sum(weight.numel() for weight in kept.parameters()) * setup.compute_dtype.itemsize


def _head_bytes(weight: Tensor, setup: TrainerSetup) -> float:
    """Returns the bytes that the language-model head needs during its backward pass.

    These hold one chunk of logits, that chunk's gradient and the weight's gradient.
    """
    value = setup.compute_dtype.itemsize
    rows = rows_per_chunk(len(weight), setup.trainer.strategy.root_device.type == "cpu")
    per_weight = (4 + value if weight.requires_grad else 0) + setup.weight_dtype.itemsize - value
    return rows * len(weight) * (2 * value + 4) + weight.numel() * per_weight

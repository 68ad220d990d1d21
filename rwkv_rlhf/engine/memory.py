"""What a rank's device needs, worked out from the sizes."""

from dataclasses import dataclass

from rwkv_rlhf.models import Architecture

# Vectors of the model's width that a block keeps of each token for the backward pass.
_SAVED_VECTORS = {4: 25, 5: 30, 6: 42, 0: 30}
_DEFAULT_SAVED_VECTORS = 40
_OPTIMIZER_FLOATS = {"sgd": 0, "lomo": 0, "adalomo": 0}  # for each parameter; others count as Adam


@dataclass(frozen=True)
class MemoryLayout:
    """How a run spreads its weights, gradients and optimizer state over the ranks."""

    world_size: int = 1
    zero_stage: int = 0  # as ZeRO counts what is sharded
    optimizer: str = "adamw"
    bytes_per_weight: int = 4
    master_weights: bool = False  # DeepSpeed's own fp32 copy
    offload_optimizer: bool = False
    offload_weights: bool = False


def model_state_bytes(trainable: int, frozen: int, largest: int, layout: MemoryLayout) -> float:
    """Weights, gradients and optimizer state. `largest` counts the largest tensor's elements."""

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
    return weights + trainable * (gradients + state * shard_fraction(1))


def activation_bytes(
    architecture: Architecture, tokens: int, bytes_per_value: int, checkpointing: bool
) -> float:
    """What autograd keeps of a micro-batch of that many tokens."""
    block = _SAVED_VECTORS.get(architecture.version, _DEFAULT_SAVED_VECTORS)
    vectors = architecture.layers + block if checkpointing else architecture.layers * block
    return tokens * architecture.width * vectors * bytes_per_value

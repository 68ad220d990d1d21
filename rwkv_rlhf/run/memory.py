"""What a rank's device needs, worked out from the sizes."""

from dataclasses import dataclass

from rwkv_rlhf.models import Architecture

# Vectors of the model's width that a block keeps of each token for the backward pass.
_KEPT = {4: 25, 5: 30, 6: 42, 0: 30}
_KEPT_BY_THE_REST = 40
_OPTIMIZER_FLOATS = {"sgd": 0, "lomo": 0, "adalomo": 0}  # for each parameter; others count as Adam


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    stage: int = 0  # as ZeRO counts what is sharded
    optimizer: str = "adamw"
    weight_bytes: int = 4
    master_weights: bool = False  # DeepSpeed's own fp32 copy
    offload_optimizer: bool = False
    offload_weights: bool = False


def weight_bytes(trained: int, frozen: int, largest: int, layout: Layout) -> float:
    """Weights, gradients and optimizer state. `largest` counts the largest tensor's elements."""

    def shared(stage: int) -> float:
        return 1 / layout.ranks if layout.stage >= stage else 1

    weights = (trained + frozen) * layout.weight_bytes * shared(3) * (not layout.offload_weights)
    weights += 2 * largest * layout.weight_bytes * (layout.stage == 3)  # while it is gathered
    if layout.optimizer.endswith("lomo"):
        return weights + min(largest, trained) * (4 + 2 * (layout.weight_bytes == 2))
    floats = _OPTIMIZER_FLOATS.get(layout.optimizer, 2)
    state = 4 * (floats + 2) if layout.master_weights else floats * layout.weight_bytes
    gradients = layout.weight_bytes * shared(2) * (not layout.offload_optimizer)
    return weights + trained * (gradients + state * shared(1) * (not layout.offload_optimizer))


def activation_bytes(shape: Architecture, tokens: int, each: int, checkpointing: bool) -> float:
    """For one pass, with `each` bytes in a number."""
    block = _KEPT.get(shape.version, _KEPT_BY_THE_REST)
    vectors = shape.layers + block if checkpointing else shape.layers * block
    return tokens * shape.width * vectors * each

"""The Lightning strategy that the options name."""

from pytorch_lightning.strategies import DDPStrategy, Strategy, StrategyRegistry

from rwkv_rlhf.distributed.compat import SingleProcessWithoutLauncher
from rwkv_rlhf.distributed.zero import deepspeed_strategy
from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.options.run import TrainerOptions


class UnwrappedDDPStrategy(SingleProcessWithoutLauncher, DDPStrategy):
    """Starts the ranks, and leaves the gradients to an optimizer that runs in the backward pass."""

    def configure_ddp(self) -> None:
        pass

    def model_to_device(self) -> None:
        """`place_models` has done that."""


class FSDP2Strategy(UnwrappedDDPStrategy):
    """Starts the ranks. `place_models` shards the weights."""


def build_strategy(
    options: TrainerOptions, precision: str, fused_backward: bool, on_cpu: bool
) -> Strategy | str:
    """`fused_backward` says that the optimizer updates during the backward pass."""
    name = options.strategy
    zero_names = [known for known in StrategyRegistry if known.startswith("deepspeed")]
    if name in zero_names or name.endswith(".json"):
        if isinstance(chosen := options.devices, list) and chosen != [*range(len(chosen))]:
            raise UserError(
                "DeepSpeed takes the first GPUs only. Choose them with CUDA_VISIBLE_DEVICES, and "
                "give trainer.devices as a count."
            )
        max_grad_norm = options.gradient_clip_val or 0.0
        return deepspeed_strategy(name, precision, max_grad_norm, fused_backward, on_cpu)
    if name not in (names := ["auto", "ddp", "fsdp", *zero_names]):
        raise UserError(
            f"trainer.strategy must be DeepSpeed's JSON file or one of {', '.join(names)}."
            f"{did_you_mean(name, names)}"
        )
    return FSDP2Strategy() if name == "fsdp" else name

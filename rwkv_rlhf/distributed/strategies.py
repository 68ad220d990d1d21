"""Builds the Lightning strategy that `trainer.strategy` names."""

from pathlib import Path

from pytorch_lightning.strategies import DDPStrategy, Strategy, StrategyRegistry

from rwkv_rlhf.distributed.compat import SingleProcessWithoutLauncher
from rwkv_rlhf.distributed.zero import deepspeed_strategy
from rwkv_rlhf.errors import UserError, did_you_mean
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.support.json_files import read_json


class UnwrappedDDPStrategy(SingleProcessWithoutLauncher, DDPStrategy):
    """Starts the ranks as DDP does, but does not wrap the model in `DistributedDataParallel`.

    Reducing gradients is left to an optimizer that runs in the backward pass, such as LOMO.
    """

    def configure_ddp(self) -> None:
        pass

    def model_to_device(self) -> None:
        """Does nothing, because `place_models` has already moved the model to its device."""


class FSDP2Strategy(UnwrappedDDPStrategy):
    """The strategy for FSDP2. It only starts the ranks, and `place_models` shards the weights."""


def build_strategy(
    options: TrainerOptions, precision: str, fused_backward: bool, on_cpu: bool
) -> Strategy | str:
    """Returns the Lightning strategy, or its name, that `trainer.strategy` asks for.

    `fused_backward` is true if the optimizer updates weights during the backward pass, as LOMO
    does.
    """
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
            f"trainer.strategy must be a DeepSpeed JSON file or one of {', '.join(names)}."
            f"{did_you_mean(name, names)}"
        )
    return FSDP2Strategy() if name == "fsdp" else name


def shards_weights(name: str) -> bool:
    """Returns whether the strategy that `trainer.strategy` names is FSDP or ZeRO-3."""
    if name.endswith(".json"):
        return bool(
            read_json(Path(name).expanduser()).get("zero_optimization", {}).get("stage") == 3
        )
    return name == "fsdp" or name.startswith("deepspeed_stage_3")

"""Builds Lightning's DeepSpeed strategy, and builds and validates its config."""

import logging
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ninja
import torch
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, StrategyRegistry
from torch import nn

from rwkv_rlhf.distributed.compat import (
    SingleProcessWithoutLauncher,
    disable_deepspeed_shared_memory_op,
)
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.support.json_files import read_json

_BUCKET = 25_000_000  # elements; Lightning's default sets 800 MB aside
# Keys that a user's DeepSpeed config may not set, and the option to use instead of each.
_SET_BY_OPTIONS = {
    "optimizer": "optim.name",
    "scheduler": "optim.schedule",
    "train_batch_size": "data.batch_size",
    "train_micro_batch_size_per_gpu": "data.batch_size",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
}


class PortableDeepSpeedStrategy(SingleProcessWithoutLauncher, DeepSpeedStrategy):
    """A DeepSpeed strategy that also runs on CPUs, which Lightning's own strategy refuses."""

    config: dict[str, Any]

    @property
    def stage(self) -> int:
        """The ZeRO stage in the config, or 0 if it has none."""
        return int(self.config.get("zero_optimization", {}).get("stage", 0))

    def offloads(self, what: str) -> bool:
        """Returns whether ZeRO offloads `what`, which is "optimizer" or "param", from the GPU."""
        section = self.config.get("zero_optimization", {}).get(f"offload_{what}") or {}
        return bool(section.get("device", "none") != "none")

    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, CPUAccelerator):
            super().setup_environment()
            return
        disable_deepspeed_shared_memory_op()
        self.parallel_devices = [torch.device("cpu", i) for i in range(self.num_processes)]
        DDPStrategy.setup_environment(self)

    def shard(self, module: nn.Module) -> None:
        """Partitions a module's parameters for ZeRO-3, in place."""
        from deepspeed import zero

        self._init_config_if_needed()
        zero.Init(module=module, config_dict_or_path=self.config)


class FusedDeepSpeedStrategy(PortableDeepSpeedStrategy):
    """The ZeRO-3 strategy for optimizers that update in the backward pass, such as LOMO.

    DeepSpeed only shards and gathers the weights, and is not given the optimizer.
    """

    def _initialize_deepspeed_train(self, model: nn.Module) -> None:
        import deepspeed

        self.optimizers = [self._init_optimizers()[0]]
        self.model = deepspeed.initialize(
            model=model, config=self.config, dist_init_required=False
        )[0]


def deepspeed_strategy(
    name: str, precision: str, clip: float, fused: bool, on_cpu: bool
) -> PortableDeepSpeedStrategy:
    """Builds and validates a DeepSpeed strategy.

    `name` is a Lightning strategy name such as `deepspeed_stage_2`, or the path of a JSON config.
    `clip` is the maximum gradient norm, and `fused` is true if the optimizer updates during the
    backward pass.
    """
    if find_spec("deepspeed") is None:
        raise UserError(f"{name} needs DeepSpeed, which runs on Linux: pip install deepspeed")
    if on_cpu:
        if precision == "16-mixed":
            raise UserError("DeepSpeed has no fp16 on a CPU. Set trainer.precision to bf16-mixed.")
        os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed builds its optimizers with whichever ninja is on the PATH.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(ninja.BIN_DIR))])
    if name in StrategyRegistry:
        sizes = {"allgather_bucket_size": _BUCKET, "reduce_bucket_size": _BUCKET}
        settings = StrategyRegistry[name]["init_params"] | sizes
    else:
        settings = {"config": _users_config(Path(name).expanduser(), precision)}
    kind = FusedDeepSpeedStrategy if fused else PortableDeepSpeedStrategy
    strategy = kind(**settings, logging_level=logging.ERROR)
    strategy.config = {
        "gradient_clipping": clip,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        **strategy.config,
        "train_micro_batch_size_per_gpu": 1,  # only its logs read this
    }
    if not strategy.stage:
        raise UserError(f"{name} has no ZeRO stage. Set one; or set trainer.strategy to ddp.")
    if fused and (strategy.stage != 3 or strategy.offloads("optimizer")):
        raise UserError(
            "LOMO and AdaLomo keep no gradients, and almost no state, to shard or offload. "
            "Set trainer.strategy to ddp; or to fsdp or deepspeed_stage_3, which shard the weights."
        )
    _validate(strategy.config, name)
    return strategy


def precision_in_config(name: str) -> str | None:
    """Returns the `trainer.precision` that a DeepSpeed config file requires, or else None."""
    config = _without_auto(read_json(Path(name).expanduser()))
    bf16, fp16 = (config.get(key, {}).get("enabled") for key in ("bf16", "fp16"))
    if bf16 or fp16:
        return "bf16-mixed" if bf16 else "16-mixed"
    return "32-true" if bf16 is False else None


def _users_config(path: Path, precision: str) -> dict[str, Any]:
    config = _without_auto(read_json(path))
    for key, option in _SET_BY_OPTIONS.items():
        if config.pop(key, 1) != 1:
            raise UserError(f"{path} sets {key}, which {option} decides. Remove it from the file.")
    for key, start in (("bf16", "bf16"), ("fp16", "16")):
        wanted = precision.startswith(start)
        if key in config and config[key].setdefault("enabled", wanted) != wanted:
            raise UserError(f"{key} in {path} disagrees with trainer.precision ({precision}).")
    return config


def _without_auto(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config without its "auto" values.

    Configs written for transformers use "auto" to leave a value to the trainer.
    """
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value != "auto"
    }


def _validate(config: dict[str, Any], name: str) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    try:
        DeepSpeedZeroConfig(**config.get("zero_optimization", {}))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"DeepSpeed refuses {name}: {' '.join(str(error).split())[:300]}"
        ) from error

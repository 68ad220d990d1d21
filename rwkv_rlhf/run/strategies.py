"""Builds Lightning's Trainer from the options."""

import logging
import os
import sys
import warnings
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ninja
import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import Trainer
from pytorch_lightning.accelerators import CPUAccelerator
from pytorch_lightning.plugins import HalfPrecision
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy, Strategy, StrategyRegistry

from rwkv_rlhf.errors import UserError, first_line, suggestion
from rwkv_rlhf.options.run import TrainerOptions

_PRECISIONS: dict[object, str] = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}


class PortableDeepSpeedStrategy(DeepSpeedStrategy):
    """Also runs on a CPU, which DeepSpeed supports and Lightning refuses."""

    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, CPUAccelerator):
            super().setup_environment()
            return
        import deepspeed

        # This op takes over a minute to build, and gloo does its job.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", i) for i in range(self.num_processes)]
        DDPStrategy.setup_environment(self)


class HalfWeights(HalfPrecision):
    """Lightning's also makes bf16 the default for new tensors, and so would round the scores."""

    def forward_context(self) -> Any:
        return nullcontext()


def build_trainer(options: TrainerOptions) -> Trainer:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # advice on data loaders
    warnings.filterwarnings("ignore", "When saving the DeepSpeed Stage 3 checkpoint")
    warnings.filterwarnings(
        "ignore", category=FutureWarning, module="torch|pytorch_lightning|deepspeed"
    )
    if options.num_nodes == 1 and sys.platform == "linux" and "WORLD_SIZE" not in os.environ:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    precision: Any = _PRECISIONS.get(options.precision, options.precision)
    on_cpu = options.accelerator == "cpu" or (
        options.accelerator == "auto" and not torch.accelerator.is_available()
    )
    if on_cpu and precision == "16-mixed":
        raise UserError(
            "fp16 needs a GPU. On a CPU, set trainer.precision to bf16-mixed or 32-true."
        )
    halved = precision == "bf16-true" and not options.strategy.startswith("deepspeed")
    try:
        return Trainer(
            accelerator=options.accelerator,
            devices=options.devices,
            num_nodes=options.num_nodes,
            strategy=_strategy(options, on_cpu),
            precision=None if halved else precision,
            plugins=[HalfWeights(precision)] if halved else None,
            # The task counts the steps, and our callbacks do the rest.
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
    except UserError:
        raise
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(
            f"Check trainer.accelerator, trainer.devices and trainer.strategy: {first_line(error)}."
        ) from error


def layout(trainer: Trainer) -> str:
    """How a checkpoint is laid out. Only the same layout can resume from it."""
    if not isinstance(trainer.strategy, DeepSpeedStrategy):
        return "unsharded"
    stage = (trainer.strategy.config or {}).get("zero_optimization", {}).get("stage", 0)
    return f"ZeRO-{stage} on {trainer.world_size} ranks"


def _strategy(options: TrainerOptions, on_cpu: bool) -> Strategy | str:
    name = options.strategy
    known = ["auto", "ddp", *(each for each in StrategyRegistry if each.startswith("deepspeed"))]
    if name not in known:
        raise UserError(
            f"trainer.strategy must be one of {', '.join(known)}.{suggestion(name, known)}"
        )
    if not name.startswith("deepspeed"):
        return name
    if find_spec("deepspeed") is None:
        raise UserError(f"{name} needs DeepSpeed, which runs on Linux: pip install deepspeed")
    if on_cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    # DeepSpeed builds its optimizers with whichever ninja is on the PATH.
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), str(Path(ninja.BIN_DIR))])
    strategy = PortableDeepSpeedStrategy(
        **StrategyRegistry[name]["init_params"],
        logging_batch_size_per_gpu=1,
        logging_level=logging.ERROR,
    )
    assert strategy.config is not None
    strategy.config["gradient_clipping"] = options.gradient_clip_val or 0.0
    strategy.config["zero_force_ds_cpu_optimizer"] = False
    return strategy

"""Builds Lightning's Trainer from the options."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import HalfPrecision, MixedPrecision
from pytorch_lightning.profilers import Profiler
from pytorch_lightning.strategies import DDPStrategy, Strategy
from torch import nn

from rwkv_rlhf.distributed.cluster import (
    choose_cluster_environment,
    devices_and_nodes,
    exit_with_rank_zero,
)
from rwkv_rlhf.distributed.compat import set_collective_timeout
from rwkv_rlhf.distributed.strategies import FSDP2Strategy, UnwrappedDDPStrategy, build_strategy
from rwkv_rlhf.distributed.zero import PortableDeepSpeedStrategy
from rwkv_rlhf.errors import UserError, first_line
from rwkv_rlhf.options.run import TrainerOptions

# A rank may tokenise a large data set, wait for a slow reward or write a large model, while the
# others wait. A rank that dies ends the run at once, without this limit.
COLLECTIVE_TIMEOUT = timedelta(days=1)
_PRECISION_ALIASES: dict[object, str] = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}
_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_NEEDS_SCRIPT_MESSAGE = (
    "Several devices need a script, which each rank runs again. Call train() from one, or use the "
    "command line; or set trainer.devices to 1."
)


class HalfWeightsPrecision(HalfPrecision):
    """A bf16-true precision plugin that leaves PyTorch's default dtype unchanged.

    Lightning's own plugin makes bf16 the default for new tensors, which would round the scores.
    """

    def forward_context(self) -> Any:
        return nullcontext()

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module  # `place_models` has already cast the weights


@dataclass(frozen=True)
class TrainerSetup:
    """A Trainer, and what its strategy and precision mean for the weights."""

    trainer: Trainer

    @property
    def deepspeed(self) -> PortableDeepSpeedStrategy | None:
        """The Trainer's DeepSpeed strategy, or None if it uses another strategy."""
        strategy = self.trainer.strategy
        return strategy if isinstance(strategy, PortableDeepSpeedStrategy) else None

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also weights.

        FSDP2 counts as 3, and an unsharded run as 0.
        """
        if self.deepspeed:
            return self.deepspeed.stage
        return 3 if isinstance(self.trainer.strategy, FSDP2Strategy) else 0

    @property
    def sharding_description(self) -> str:
        """A description of the sharding, which checkpoints store and a resume must match."""
        if not self.zero_stage:
            return "unsharded"
        name = f"ZeRO-{self.zero_stage}" if self.deepspeed else "FSDP2"
        return f"{name} on {self.trainer.world_size} rank(s)"

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype in which matrix products are computed."""
        return _DTYPES[self.trainer.precision.partition("-")[0]]

    @property
    def weight_dtype(self) -> torch.dtype:
        """The dtype of the parameters. Under DeepSpeed, mixed precision casts them too."""
        casts_weights = self.deepspeed or "true" in self.trainer.precision
        return self.compute_dtype if casts_weights else torch.float32


def build_trainer(
    options: TrainerOptions, fused_backward: bool, profiler: Profiler | None
) -> TrainerSetup:
    """Builds the Lightning Trainer, without callbacks or loggers.

    `fused_backward` is true for LOMO and AdaLomo, which update the weights during the backward
    pass.
    """
    precision = _PRECISION_ALIASES.get(options.precision, str(options.precision))
    on_cpu = options.accelerator == "cpu" or (
        options.accelerator == "auto" and not torch.accelerator.is_available()
    )
    strategy = build_strategy(options, precision, fused_backward, on_cpu)
    plugins: list[Any] = []
    if precision == "bf16-true" and not isinstance(strategy, PortableDeepSpeedStrategy):
        plugins.append(HalfWeightsPrecision("bf16-true"))
    elif precision == "16-mixed" and on_cpu:  # Lightning would change it to bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")))
    precision_argument: Any = None if plugins else precision
    if environment := choose_cluster_environment():
        plugins.append(environment)
    devices, nodes = devices_and_nodes(options)
    exit_with_rank_zero(nodes)

    def build(strategy: Strategy | str) -> Trainer:
        return Trainer(
            accelerator=options.accelerator,
            devices=devices,
            num_nodes=nodes,
            strategy=strategy,
            precision=precision_argument,
            plugins=plugins,
            profiler=profiler,
            max_epochs=-1,
            log_every_n_steps=options.log_every_n_steps,
            reload_dataloaders_every_n_epochs=1,  # an epoch's order follows from its number
            num_sanity_val_steps=0,
            logger=False,
            enable_autolog_hparams=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )

    try:
        trainer = build(strategy)
        if fused_backward and type(trainer.strategy) is DDPStrategy:
            trainer = build(UnwrappedDDPStrategy())  # DDP would average after the update
    except (MisconfigurationException, ValueError, TypeError) as error:
        if "interactive environment" in str(error):
            raise UserError(_NEEDS_SCRIPT_MESSAGE) from error
        raise UserError(
            f"Check trainer.accelerator, trainer.devices and trainer.strategy: {first_line(error)}."
        ) from error
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    starts_ranks = trainer.world_size > 1 and cluster and not cluster.creates_processes_externally
    if starts_ranks and not hasattr(sys.modules["__main__"], "__file__"):
        raise UserError(_NEEDS_SCRIPT_MESSAGE)
    set_collective_timeout(trainer.strategy, COLLECTIVE_TIMEOUT)
    return TrainerSetup(trainer)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides start-up messages and irrelevant warnings from Lightning, PyTorch and DeepSpeed.

    Profilers still print their reports.
    """
    loggers = [
        logging.getLogger(name)
        for name in (
            "pytorch_lightning.utilities",
            "pytorch_lightning.accelerators",
            "lightning_fabric",
            "lightning.pytorch.utilities",
            "lightning",  # once imported, it takes over the messages that both packages share
        )
    ]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)  # advice on data loaders
        # FSDP2 warns about in-place changes to `v_first`, but the blocks never modify it.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        warnings.filterwarnings(
            "ignore", category=FutureWarning, module="torch|pytorch_lightning|deepspeed"
        )
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

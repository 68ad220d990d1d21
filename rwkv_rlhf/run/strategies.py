"""Builds Lightning's Trainer from the options, and puts the model where its strategy wants it."""

import logging
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.warnings import PossibleUserWarning
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import HalfPrecision, MixedPrecision
from pytorch_lightning.strategies import DDPStrategy, Strategy, StrategyRegistry
from torch import distributed as dist
from torch import nn

from rwkv_rlhf.errors import UserError, did_you_mean, first_line
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import materialize
from rwkv_rlhf.options.run import TrainerOptions
from rwkv_rlhf.run.cluster import tie_ranks_together, topology
from rwkv_rlhf.run.zero import PortableDeepSpeedStrategy, deepspeed_strategy
from rwkv_rlhf.tasks.task import Task

_PRECISIONS: dict[object, str] = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}
_DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
_FSDP = ("fsdp", "fsdp2")


class Unwrapped(DDPStrategy):
    """Starts the ranks, and leaves the gradients to FSDP2 or to a fused optimizer."""

    def configure_ddp(self) -> None:
        pass

    def model_to_device(self) -> None:
        """`Setup.place` has done that."""


class HalfWeights(HalfPrecision):
    """Lightning's also makes bf16 the default for new tensors, and so would round the scores."""

    def forward_context(self) -> Any:
        return nullcontext()

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module  # `Setup.place` has done that


class Setup:
    def __init__(self, options: TrainerOptions, fused: bool) -> None:
        _quieten()
        precision = _PRECISIONS.get(options.precision, str(options.precision))
        on_cpu = options.accelerator == "cpu" or (
            options.accelerator == "auto" and not torch.accelerator.is_available()
        )
        strategy = _strategy(options, precision, fused, on_cpu)
        self.zero = strategy if isinstance(strategy, PortableDeepSpeedStrategy) else None
        self.fsdp = options.strategy in _FSDP
        self.dtype = _DTYPES[precision.partition("-")[0]]  # of the computation
        self.weight_dtype = self.dtype if self.zero or "true" in precision else torch.float32

        plugins: list[Any] = []
        if precision == "bf16-true" and not self.zero:
            plugins.append(HalfWeights("bf16-true"))
        elif precision == "16-mixed" and on_cpu:  # Lightning would change it to bf16
            plugins.append(MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")))
        given: Any = None if plugins else precision
        if SLURMEnvironment.detect():  # its requeueing would look for checkpoints of its own
            plugins.append(SLURMEnvironment(auto_requeue=False))
        devices, nodes = topology(options)
        tie_ranks_together(nodes)

        def build(strategy: Strategy | str) -> Trainer:
            return Trainer(
                accelerator=options.accelerator,
                devices=devices,
                num_nodes=nodes,
                strategy=strategy,
                precision=given,
                plugins=plugins,
                # The task counts the steps, and our callbacks do the rest.
                max_epochs=1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                use_distributed_sampler=False,
            )

        try:
            self.trainer = build(strategy)
            if fused and type(self.trainer.strategy) is DDPStrategy:
                self.trainer = build(Unwrapped())  # DDP would average after the update
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(
                "Check trainer.accelerator, trainer.devices and trainer.strategy: "
                f"{first_line(error)}."
            ) from error

    @property
    def stage(self) -> int:
        """What is sharded, as ZeRO counts: 1 the optimizer, 2 gradients too, 3 weights too."""
        return self.zero.stage if self.zero else 3 * self.fsdp

    @property
    def layout(self) -> str:
        """Only a checkpoint of the same layout can be resumed."""
        kind = f"ZeRO-{self.stage}" if self.zero else "FSDP2"
        sharded = f"{kind} on {self.trainer.world_size} rank(s)"
        return sharded if self.zero or self.fsdp else "unsharded"

    def place(self, task: Task) -> None:
        """Copies the weights out of their files a block at a time, and shards each in turn."""
        device = torch.device("cpu") if task.device.type == "cpu" else task.device
        for model in task.children():
            if self.stage < 3:
                materialize(model, device, self.weight_dtype)
                continue
            for unit in _units(model):
                self._shard(materialize(unit, device, self.weight_dtype))
            for each in model.parameters(recurse=False):
                each.data = each.data.to(device, self.weight_dtype, copy=True)
            self._shard(model)
        if isinstance(self.trainer.strategy, Unwrapped) and not self.fsdp:
            for each in filter(lambda x: x.requires_grad, task.parameters()):
                dist.broadcast(each.data, 0)

    def _shard(self, module: nn.Module) -> None:
        if self.zero:
            self.zero.shard(module)
            return
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        if hasattr(module, "unshard"):  # a model that is one unit
            return
        mesh = init_device_mesh(self.trainer.strategy.root_device.type, (self.trainer.world_size,))
        # Casting the inputs would round the recurrent state.
        policy = fsdp.MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        if isinstance(module, Backbone):
            fsdp.register_fsdp_forward_method(module, "hidden_states")


def _units(module: nn.Module) -> list[nn.Module]:
    """The parts that are gathered together: each block, and each layer outside the blocks."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    parts = [each for each in module.children() if any(True for _ in each.parameters())]
    return [unit for each in parts for unit in _units(each)] or [module]


def _strategy(options: TrainerOptions, precision: str, fused: bool, on_cpu: bool) -> Strategy | str:
    name = options.strategy
    zero = [each for each in StrategyRegistry if each.startswith("deepspeed")]
    if name in zero or name.endswith(".json"):
        if isinstance(chosen := options.devices, list) and chosen != [*range(len(chosen))]:
            raise UserError(
                "DeepSpeed takes the first GPUs only. Choose them with CUDA_VISIBLE_DEVICES, and "
                "give trainer.devices as a count."
            )
        return deepspeed_strategy(name, precision, options.gradient_clip_val or 0.0, fused, on_cpu)
    if name not in (known := ["auto", "ddp", *_FSDP, *zero]):
        raise UserError(
            f"trainer.strategy must be DeepSpeed's JSON file or one of {', '.join(known)}."
            f"{did_you_mean(name, known)}"
        )
    return Unwrapped() if name in _FSDP else name


def _quieten() -> None:
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)  # advice on data loaders
    # FSDP2 fears an in-place change to `v_first`, which blocks only read and hand on.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    warnings.filterwarnings(
        "ignore", category=FutureWarning, module="torch|pytorch_lightning|deepspeed"
    )

"""Moves a method's memory-mapped models to the device, and shards them if the strategy does."""

import torch
from torch import distributed as dist
from torch import nn

from rwkv_rlhf.distributed.strategies import UnwrappedDDPStrategy
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.frozen import frozen_dtypes, use_frozen_layers
from rwkv_rlhf.models.parameters import layer_units, materialize
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.training.setup.trainer import TrainerSetup


def use_frozen_training_layers(models: nn.Module, options: RunOptions, setup: TrainerSetup) -> None:
    """Chooses the layers that hold the frozen base of each model that has an adapter."""
    for model in list(models.modules()):
        if isinstance(model, Backbone) and model.adapter:
            use_frozen_layers(model, setup.compute_dtype, options.model.quantization)


def place_models(module: nn.Module, setup: TrainerSetup) -> None:
    """Copies the module's child models to the device, in the run's weight dtype.

    Under ZeRO-3 and FSDP2, each block is sharded as soon as it is copied, so no device holds a
    whole model.
    """
    strategy, dtype = setup.trainer.strategy, setup.weight_dtype
    device, dtypes = strategy.root_device, frozen_dtypes(module, setup.compute_dtype)
    for model in module.children():
        if setup.zero_stage < 3:
            materialize(model, device, dtype, dtypes)
            continue
        for unit in layer_units(model):
            _shard(materialize(unit, device, dtype, dtypes), setup)
        for parameter in model.parameters(recurse=False):
            parameter.data = parameter.data.to(device, dtype, copy=True)
        _shard(model, setup)
    if type(strategy) is UnwrappedDDPStrategy:
        for parameter in module.parameters():
            if parameter.requires_grad:
                dist.broadcast(parameter.data, 0)


def _shard(module: nn.Module, setup: TrainerSetup) -> None:
    if setup.deepspeed:
        setup.deepspeed.shard(module)
        return
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if hasattr(module, "unshard"):  # already sharded, as the model is a single unit
        return
    mesh = init_device_mesh(setup.trainer.strategy.root_device.type, (setup.trainer.world_size,))
    # Casting the inputs would round the recurrent state.
    policy = fsdp.MixedPrecisionPolicy(
        setup.compute_dtype, torch.float32, cast_forward_inputs=False
    )
    fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    if isinstance(module, Backbone):
        fsdp.register_fsdp_forward_method(module, "hidden_states")

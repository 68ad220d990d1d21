"""Moves a method's models from their files to where the strategy wants them."""

import torch
from torch import distributed as dist
from torch import nn

from rwkv_rlhf.distributed.strategies import UnwrappedDDPStrategy
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.models.parameters import layer_units, materialize
from rwkv_rlhf.training.setup.trainer import TrainerSetup


def place_models(module: nn.Module, setup: TrainerSetup) -> None:
    """Copies the weights of the module's children a block at a time, and shards each in turn."""
    strategy, dtype = setup.trainer.strategy, setup.weight_dtype
    device = strategy.root_device
    for model in module.children():
        if setup.zero_stage < 3:
            materialize(model, device, dtype)
            continue
        for unit in layer_units(model):
            _shard(materialize(unit, device, dtype), setup)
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

    if hasattr(module, "unshard"):  # a model that is one unit
        return
    mesh = init_device_mesh(setup.trainer.strategy.root_device.type, (setup.trainer.world_size,))
    # Casting the inputs would round the recurrent state.
    policy = fsdp.MixedPrecisionPolicy(
        setup.compute_dtype, torch.float32, cast_forward_inputs=False
    )
    fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
    if isinstance(module, Backbone):
        fsdp.register_fsdp_forward_method(module, "hidden_states")

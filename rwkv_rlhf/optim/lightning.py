"""Builds an optimizer that is compatible with a LightningModule's Trainer."""

from pytorch_lightning import LightningModule
from pytorch_lightning.strategies import DeepSpeedStrategy
from torch.optim import Optimizer

from rwkv_rlhf.distributed.compat import attached_trainer
from rwkv_rlhf.optim.factory import build_optimizer
from rwkv_rlhf.options.run import OptimOptions


def build_optimizer_for(module: LightningModule, options: OptimOptions) -> Optimizer:
    """Builds an optimizer for the module's trainable parameters.

    If the module has a Trainer, the implementation is chosen to suit its strategy and gradient
    clipping.
    """
    trainer = attached_trainer(module)
    if trainer is None:
        return build_optimizer(module.named_parameters(), options, module.device)
    strategy, zero = trainer.strategy, None
    if isinstance(strategy, DeepSpeedStrategy):
        zero = (strategy.config or {}).get("zero_optimization", {})
    # Under mixed precision, Lightning's own clipping refuses a fused optimizer.
    fused = not (trainer.gradient_clip_val and "mixed" in trainer.precision)
    return build_optimizer(module.named_parameters(), options, strategy.root_device, zero, fused)

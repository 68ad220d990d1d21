"""Supports training a `RewardModel` with the user's own Lightning Trainer.

It turns the model's `args` into a config, an optimizer and a schedule, and computes the logged
loss.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from rwkv_rlhf.distributed import compat
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.objectives.preference import loss_function, pairwise_accuracy
from rwkv_rlhf.optim import lr_factor
from rwkv_rlhf.optim.lightning import build_optimizer_for
from rwkv_rlhf.options.reward import RewardConfig
from rwkv_rlhf.options.run import OptimOptions


def as_reward_config(given: Mapping[str, Any]) -> RewardConfig:
    """Builds a `RewardConfig` from the user's settings.

    It reads the config's own fields, and RWKV-LM's `warmup_steps` and `ctx_len`. Other names are
    ignored.
    """
    settings = {
        field.name: given[field.name] for field in fields(RewardConfig) if field.name in given
    }
    if (steps := given.get("warmup_steps") or 0) > 0 and settings.setdefault(
        "warmup", steps
    ) != steps:
        _warn("warmup_steps has no effect, as warmup is given too.")
    if length := given.get("ctx_len"):
        if settings.get("padding") != "embed":
            _warn(
                "ctx_len has no effect: the model takes rows of any length, and cuts none. "
                'With padding="embed" it is the length that `score` pads to.'
            )
        elif settings.get("max_length") is None:
            settings["max_length"] = length
        elif settings["max_length"] != length:
            _warn("ctx_len has no effect, as max_length is given too.")
    return RewardConfig(**settings)


def configure_optimizers(module: LightningModule, config: RewardConfig) -> OptimizerLRScheduler:
    """Returns AdamW and any learning-rate schedule, for the user's own Lightning Trainer."""
    total = math.inf
    decays = config.lr_final not in (None, config.lr_init) and config.lr_init > 0
    needs_length = config.schedule != "constant" or 0 < config.warmup < 1
    if decays or needs_length:
        estimate = module.trainer.estimated_stepping_batches
        total = estimate if estimate >= 0 else math.inf
    if needs_length and total == math.inf:
        raise UserError("A schedule needs the length of the run. Set max_steps or max_epochs.")
    if decays and total == math.inf:
        _warn("lr_final has no effect, as the run's length is unknown. Set max_steps.")
        decays = False
    options = OptimOptions(
        lr=config.lr_init,
        betas=config.betas,
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        layerwise_lr=config.layerwise_lr,
        my_pile_stage=config.my_pile_stage,
        schedule="cosine" if decays and config.schedule == "constant" else config.schedule,
        warmup=config.warmup,
        final_lr_ratio=config.lr_final / config.lr_init
        if config.lr_final and config.lr_init
        else 0,
    )
    optimizer = build_optimizer_for(module, options)
    if options.schedule == "constant" and not options.warmup:
        return optimizer
    steps = 0 if total == math.inf else int(total)
    schedule = LambdaLR(optimizer, lambda step: lr_factor(step, steps, options))
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def logged_loss(
    module: LightningModule, config: RewardConfig, stage: str, preferred: Tensor, alternate: Tensor
) -> Tensor:
    """Returns the pairwise loss of the rewards, and logs loss and accuracy if a Trainer is set."""
    loss = loss_function(preferred, alternate, config.margin, config.centering)
    if compat.attached_trainer(module):
        metrics = {
            f"{stage}/loss": loss,
            f"{stage}/accuracy": pairwise_accuracy(preferred, alternate).mean(),
        }
        module.log_dict(metrics, prog_bar=True, batch_size=len(preferred), sync_dist=stage == "val")
    return loss


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)

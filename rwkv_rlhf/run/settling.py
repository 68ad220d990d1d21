"""Fills in the options that depend on others, and refuses those that cannot go together."""

from dataclasses import replace
from typing import TypeVar

from rwkv_rlhf.errors import UserError
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, optimizer_class
from rwkv_rlhf.options.run import RunOptions

Options = TypeVar("Options", bound=RunOptions)

_SCRATCH_LR = {"adalomo": 1e-3, "lomo": 5e-2}
_ADAPTER_FACTORS = {None: 1, "lora": 10, "state": 1000}


def settled(options: Options) -> Options:
    optim, adapter = options.optim, options.adapter
    optimizer_class(optim.name)
    if adapter.path:
        if adapter.kind == "state":
            raise UserError("adapter.path continues LoRA. To go on with a state, use model.base.")
        adapter = replace(adapter, kind="lora")
    if adapter.kind and not options.model.base:
        raise UserError("An adapter needs a trained model to adapt. Name one in model.base.")
    if adapter.kind and options.model.special_tokens:
        raise UserError(
            "model.special_tokens need their embeddings trained, and an adapter freezes those. "
            "Add them in a run without an adapter first."
        )
    if optim.name in FUSED_BACKWARD_OPTIMIZERS:
        _check_fused(options)
    if optim.lr is None:
        optim = replace(optim, lr=_rate(replace(options, adapter=adapter)))
    return replace(options, optim=optim, adapter=adapter)


def _rate(options: RunOptions) -> float:
    if not options.model.base:
        return _SCRATCH_LR.get(options.optim.name, 5e-4)
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS:
        return 1e-3
    return float(f"{options.pretrained_lr * _ADAPTER_FACTORS[options.adapter.kind]:.3g}")


def _check_fused(options: RunOptions) -> None:
    why = f"{options.optim.name} updates during the backward pass and keeps no gradient, so it"
    if options.trainer.accumulate_grad_batches > options.minibatches or options.data.max_tokens:
        raise UserError(
            f"{why} cannot add up several passes. Set trainer.accumulate_grad_batches to "
            f"{options.minibatches}, and leave data.max_tokens unset."
        )
    if options.trainer.precision in ("16-mixed", 16):
        raise UserError(f"{why} cannot undo an overflow of fp16. Use bf16-mixed or bf16-true.")

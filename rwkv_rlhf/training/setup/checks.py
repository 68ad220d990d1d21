"""Refuses options that cannot go together, before any model or data is read."""

from dataclasses import is_dataclass

from rwkv_rlhf.distributed.strategies import shards_weights
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.kernels.nf4 import bitsandbytes
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, optimizer_class
from rwkv_rlhf.optim.factory import ADAMW_8BIT
from rwkv_rlhf.options.data_sources import path_of
from rwkv_rlhf.options.dotted import as_list, get_option, option_types
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.redaction import HIDDEN
from rwkv_rlhf.support.imports import is_label


def check_options(options: RunOptions) -> None:
    """Raises UserError if the run cannot start, without loading any model or data."""
    _check_python_objects_are_present(options)
    _check_secrets_are_present(options)
    check_compatible(options)
    optimizer_class(options.optim.name)
    if options.model.quantization or getattr(
        getattr(options, "reward", None), "quantization", None
    ):
        bitsandbytes()


def check_compatible(options: RunOptions) -> None:
    """Raises UserError for options that cannot go together. It imports no optional package."""
    options.check()
    _check_quantization(options)
    if options.adapter.path and options.adapter.kind == "state":
        raise UserError("adapter.path is for LoRA. To keep training a tuned state, use model.base.")
    if options.adapter.trained_kind and not options.model.base:
        raise UserError("An adapter needs a trained model to adapt. Name one in model.base.")
    if options.adapter.trained_kind and options.model.special_tokens:
        raise UserError(
            "model.special_tokens need their embeddings trained, and an adapter freezes those. "
            "Add them in a run without an adapter first."
        )
    if options.adapter.trained_kind and (options.model.vision or options.model.trainable):
        raise UserError(
            "An adapter freezes the projector. Train that first, with no adapter; then name the "
            "result in model.base, and leave model.vision and model.trainable unset."
        )
    if options.optim.name in FUSED_BACKWARD_OPTIMIZERS:
        _check_fused_backward(options)


def _check_quantization(options: RunOptions) -> None:
    """Raises UserError if a quantised base or optimizer cannot work with the other options."""
    strategy = options.trainer.strategy
    if options.optim.name == ADAMW_8BIT and strategy not in ("auto", "ddp"):
        raise UserError(
            f"The state of {ADAMW_8BIT} cannot be sharded, as {strategy} would do. Set optim.name "
            "to adamw, or trainer.strategy to ddp."
        )
    if not options.model.quantization:
        return
    if not options.adapter.trained_kind:
        raise UserError(
            "model.quantization freezes the base, so it needs an adapter to train. Say "
            "--adapter.kind lora."
        )
    if shards_weights(strategy):
        raise UserError(
            f"Weights in {options.model.quantization} cannot be sharded, as {strategy} would do. "
            "Set trainer.strategy to ddp or deepspeed_stage_2, or leave model.quantization unset."
        )


def _check_python_objects_are_present(options: RunOptions) -> None:
    missing = [
        f"{name} was {value}"
        for name, kind in option_types(type(options)).items()
        if not is_dataclass(kind)
        for value in map(path_of, as_list(get_option(options, name)))
        if is_label(value)
    ]
    if missing:
        raise UserError(
            f"The run had Python objects that config.yaml cannot hold: {'; '.join(missing)}. "
            "Pass each to train() again, or give its option another value."
        )


def _check_secrets_are_present(options: RunOptions) -> None:
    missing = [
        f"--{name}"
        for name, kind in option_types(type(options)).items()
        if not is_dataclass(kind) and HIDDEN in str(get_option(options, name))
    ]
    if missing:
        raise UserError(
            f"config.yaml stores {HIDDEN} in place of a key or a password. Give the whole value of "
            f"{' and '.join(missing)} again."
        )


def _check_fused_backward(options: RunOptions) -> None:
    why = f"{options.optim.name} updates during the backward pass and keeps no gradient, so it"
    if options.trainer.accumulate_grad_batches > options.minibatches or options.data.max_tokens:
        raise UserError(
            f"{why} cannot do gradient accumulation. Set trainer.accumulate_grad_batches to "
            f"{options.minibatches}, and leave data.max_tokens unset."
        )
    if options.trainer.precision in ("16-mixed", 16):
        raise UserError(f"{why} cannot undo an overflow of fp16. Use bf16-mixed or bf16-true.")

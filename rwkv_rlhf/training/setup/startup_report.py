"""Prints the report with which a training run starts."""

from collections.abc import Callable
from statistics import mean

import numpy as np
import torch
from torch import nn

from rwkv_rlhf import console
from rwkv_rlhf.data.tokenized.examples import Example
from rwkv_rlhf.data.tokenized.mixture import describe_sources
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, peak_lr
from rwkv_rlhf.options.data_sources import parse_sources
from rwkv_rlhf.training.context import RunContext
from rwkv_rlhf.training.setup.memory import count_trainable, memory_layout
from rwkv_rlhf.training.setup.token_budget import Budget
from rwkv_rlhf.training.validation import source_names


def print_startup_report(context: RunContext, models: nn.Module, backbone: Backbone) -> None:
    """Prints the model, its parameter count, the run's length and its sources of data.

    It also builds the model's kernel, so that the report can name the one in use.
    """
    options, setup = context.options, context.trainer_setup
    kernel = backbone.prepare_kernel(setup.compute_dtype, context.device)
    origin = f"from {options.model.base}" if options.model.base else "from scratch"
    chat_format = context.data.chat_format
    console.info(
        f"Model: {backbone.architecture}, {origin}; tokenizer {chat_format.tokenizer.name}, "
        f"template {chat_format.template}."
    )
    if vision := backbone.vision:
        parts = {
            "encoder": vision.encoder,
            "projector": vision.projector,
            "language model": backbone.blocks,
        }
        trained = [
            name for name, part in parts.items() if any(x.requires_grad for x in part.parameters())
        ]
        console.info(
            f"Vision: {vision.source}, {vision.preprocessing.image_size} pixels to {vision.tokens} "
            f"tokens. Trained: {', '.join(trained)}."
        )
    total = sum(parameter.numel() for parameter in models.parameters())
    console.info(f"Parameters: {count_trainable(models):,} trainable of {total:,}.")
    console.info(
        f"Run: {context.total_steps:,} steps of {context.batch_plan.global_batch_size} records "
        f"at a peak learning rate of {options.optim.lr:g}, on {setup.trainer.world_size} "
        f"{context.device.type} device(s) with {kernel}, in {_describe_arithmetic(context)}."
    )
    _print_sources(context)
    layout = memory_layout(setup, options.optim.name)
    if layout.bytes_per_weight < 4 and not layout.master_weights:
        _warn_of_lost_updates(context, models)


def _print_sources(context: RunContext) -> None:
    data = context.data
    train, val = parse_sources(context.options.data.train), parse_sources(context.options.data.val)
    if len(train) > 1:
        console.info(describe_sources(train, data.train_sizes, context.total_draws, "this run"))
    if names := source_names(context.options.data.val):
        console.info("Each source of validation data also has its own metrics:")
        sizes = np.bincount(data.val_sources, minlength=len(val))
        for name, source, size in zip(names, val, sizes, strict=True):
            console.info(f"  val/{name}/* for {source.path}: {size:,} records.")
    if any(source.weight for source in val):
        console.info(
            "Warning: the weights in data.val have no effect, since validation counts every "
            "record once.",
            "yellow",
        )


def _describe_arithmetic(context: RunContext) -> str:
    precision, options = context.trainer_setup.trainer.precision, context.options
    tf32 = " with TF32" if options.trainer.tf32 else ""
    return f"{precision}{tf32}{', compiled' if options.model.compile else ''}"


def _warn_of_lost_updates(context: RunContext, models: nn.Module) -> None:
    optim, dtype = context.options.optim, context.trainer_setup.weight_dtype
    if optim.name in FUSED_BACKWARD_OPTIMIZERS or "adam" not in optim.name.lower():
        extent = "small updates will round away"
    else:
        # Adam moves a weight by about the learning rate, and a move under half an ulp is lost.
        trainable = [
            parameter.detach().flatten()
            for parameter in models.parameters()
            if parameter.requires_grad
        ]
        sample = torch.cat([weights[::101].float() for weights in trainable])
        half_spacing = torch.finfo(dtype).eps / 2 * sample.abs().log2().floor().exp2()
        stuck = float((half_spacing > peak_lr(optim)).float().mean())
        if stuck < 0.05:
            return
        extent = (
            f"at a learning rate of {optim.lr:g}, updates to {stuck:.0%} of them will round away"
        )
    console.info(
        f"Warning: the trained weights are in {str(dtype).removeprefix('torch.')} with no fp32 "
        f"master copy, so {extent}. AdamW with trainer.precision bf16-mixed keeps such a copy.",
        "yellow",
    )


def print_memory_report(
    context: RunContext, budget: Budget, free_bytes: int, example_tokens: Callable[[Example], int]
) -> None:
    """Prints the memory estimate and the size of the passes, and warns if they may not fit."""
    train, estimate = context.data.train, budget.estimate
    sample = [train[index] for index in range(0, len(train), len(train) // 1000 + 1)]
    plan = context.batch_plan
    records = plan.batch_size * (plan.accumulation_steps if plan.merges else 1)
    tokens = round(records * mean(map(example_tokens, sample)))
    tokens = min(tokens, budget.max_tokens or tokens)
    report = (
        f"Memory for a rank, estimated: {console.format_bytes(estimate.model_state)} for the "
        f"models and the optimizer, and {console.format_bytes(estimate.microbatch(tokens))} for "
        f"a pass of {tokens:,} tokens."
    )
    if budget.max_tokens:
        report += f" data.max_tokens is {budget.max_tokens:,}."
    if budget.activation_checkpointing:
        report += " Activation checkpointing is on."
    console.info(report)
    if (needed := estimate.total(tokens)) > free_bytes:
        console.info(
            f"Warning: that is {console.format_bytes(needed)} in all, and only "
            f"{console.format_bytes(free_bytes)} are free for it. `rwkv-rlhf plan "
            f"{context.method_name}` with the same options says what would fit.",
            "yellow",
        )

"""What a run says before it starts."""

from statistics import mean

import torch

from rwkv_rlhf import console
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, peak_lr
from rwkv_rlhf.training.module import TrainingModule
from rwkv_rlhf.training.setup.memory import count_trainable, estimate_memory, memory_layout


def print_startup_report(module: TrainingModule) -> None:
    """The model, its memory and the run's length. It also builds the kernel, to name it."""
    context, options, setup = module.context, module.options, module.context.trainer_setup
    kernel = module.backbone.prepare_kernel(setup.compute_dtype, module.device)
    origin = f"from {options.model.base}" if options.model.base else "from scratch"
    chat_format = context.data.chat_format
    console.info(
        f"Model: {module.backbone.architecture}, {origin}; tokenizer {chat_format.tokenizer.name}, "
        f"template {chat_format.template}."
    )
    if vision := module.backbone.vision:
        parts = {
            "encoder": vision.encoder,
            "projector": vision.projector,
            "language model": module.backbone.blocks,
        }
        trained = [
            name for name, part in parts.items() if any(x.requires_grad for x in part.parameters())
        ]
        console.info(
            f"Vision: {vision.source}, {vision.preprocessing.image_size} pixels to {vision.tokens} "
            f"tokens. Trained: {', '.join(trained)}."
        )
    total = sum(parameter.numel() for parameter in module.parameters())
    console.info(f"Parameters: {count_trainable(module):,} trainable of {total:,}.")
    estimate, tokens = estimate_memory(module), _typical_microbatch_tokens(module)
    console.info(
        f"Memory for a rank, estimated: {console.format_bytes(estimate.model_state)} for weights, "
        f"gradients and the optimizer, and {console.format_bytes(estimate.microbatch(tokens))} for "
        f"a micro-batch of {tokens:,} tokens."
    )
    console.info(
        f"Run: {context.total_steps:,} steps of {context.batch_plan.global_batch_size} records "
        f"at a peak learning rate of {options.optim.lr:g}, on {setup.trainer.world_size} "
        f"{module.device.type} device(s) with {kernel}, in {_describe_arithmetic(module)}."
    )
    layout = memory_layout(setup, options.optim.name)
    if layout.bytes_per_weight < 4 and not layout.master_weights:
        _warn_of_lost_updates(module)


def _describe_arithmetic(module: TrainingModule) -> str:
    precision, options = module.context.trainer_setup.trainer.precision, module.options
    tf32 = " with TF32" if options.trainer.tf32 else ""
    return f"{precision}{tf32}{', compiled' if options.model.compile else ''}"


def _warn_of_lost_updates(module: TrainingModule) -> None:
    optim, dtype = module.options.optim, module.context.trainer_setup.weight_dtype
    if optim.name in FUSED_BACKWARD_OPTIMIZERS or "adam" not in optim.name.lower():
        extent = "small updates will round away"
    else:
        # Adam moves a weight by about the learning rate, and rounding undoes under half a spacing.
        trainable = [
            parameter.detach().flatten()
            for parameter in module.parameters()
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
        f"master copy, so {extent}. AdamW with trainer.precision bf16-mixed keeps one.",
        "yellow",
    )


def _typical_microbatch_tokens(module: TrainingModule) -> int:
    train, schedule = module.context.data.train, module.context.batch_plan
    sample = [train[index] for index in range(0, len(train), len(train) // 1000 + 1)]
    typical = round(schedule.batch_size * mean(map(module.max_example_tokens, sample)))
    return min(typical, schedule.max_tokens or typical)

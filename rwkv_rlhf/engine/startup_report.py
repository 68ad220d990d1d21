"""What a run says before it starts."""

from statistics import mean

import torch
from torch import nn

from rwkv_rlhf import console
from rwkv_rlhf.engine.memory import MemoryLayout, activation_bytes, model_state_bytes
from rwkv_rlhf.engine.module import RunContext, TrainingModule
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS, peak_lr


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
    sizes = [parameter.numel() for parameter in module.parameters()]
    trainable, layout = _count_trainable(module), _memory_layout(context)
    state_bytes = model_state_bytes(trainable, sum(sizes) - trainable, max(sizes), layout)
    tokens = _typical_microbatch_tokens(module)
    activations = sum(
        activation_bytes(
            model.architecture, tokens, setup.compute_dtype.itemsize, model.activation_checkpointing
        )
        for model in module.modules()
        if isinstance(model, Backbone) and _count_trainable(model)
    )
    console.info(f"Parameters: {trainable:,} trainable of {sum(sizes):,}.")
    console.info(
        f"Memory for a rank, estimated: {console.format_bytes(state_bytes)} for weights, "
        f"gradients and the optimizer, and {console.format_bytes(activations)} for a micro-batch "
        f"of {tokens:,} tokens."
    )
    console.info(
        f"Run: {context.total_steps:,} steps of {context.batch_schedule.global_batch_size} records "
        f"at a peak learning rate of {options.optim.lr:g}, on {setup.trainer.world_size} "
        f"{module.device.type} device(s) with {kernel}."
    )
    if layout.bytes_per_weight < 4 and not layout.master_weights:
        _warn_of_lost_updates(module)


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


def _count_trainable(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _memory_layout(context: RunContext) -> MemoryLayout:
    setup, optimizer = context.trainer_setup, context.options.optim.name
    deepspeed = setup.deepspeed
    return MemoryLayout(
        setup.trainer.world_size,
        setup.zero_stage,
        optimizer,
        setup.weight_dtype.itemsize,
        master_weights=deepspeed is not None and optimizer not in FUSED_BACKWARD_OPTIMIZERS,
        offload_optimizer=bool(deepspeed and deepspeed.offloads("optimizer")),
        offload_weights=bool(deepspeed and deepspeed.offloads("param")),
    )


def _typical_microbatch_tokens(module: TrainingModule) -> int:
    train, schedule = module.context.data.train, module.context.batch_schedule
    sample = [train[index] for index in range(0, len(train), len(train) // 1000 + 1)]
    typical = round(schedule.batch_size * mean(map(module.max_example_tokens, sample)))
    return min(typical, schedule.max_tokens or typical)

"""What a run says before it starts."""

from statistics import mean

from rwkv_rlhf import console
from rwkv_rlhf.models import Backbone
from rwkv_rlhf.optim import FUSED_BACKWARD_OPTIMIZERS
from rwkv_rlhf.options.run import RunOptions
from rwkv_rlhf.run.memory import Layout, activation_bytes, weight_bytes
from rwkv_rlhf.run.strategies import Setup
from rwkv_rlhf.tasks.task import Task


def announce(task: Task, options: RunOptions, setup: Setup) -> None:
    shape, plan, trainer = task.backbone.architecture, task.plan, setup.trainer
    device, chat_format = trainer.strategy.root_device, plan.data.chat_format
    kernel = task.backbone.prepare_kernel(setup.dtype, device)
    origin = f"from {options.model.base}" if options.model.base else "from scratch"
    console.info(
        f"Model: {shape}, {origin}; tokenizer {chat_format.tokenizer.name}, "
        f"template {chat_format.template}."
    )
    sizes = [each.numel() for each in task.parameters()]
    trained = sum(each.numel() for each in task.parameters() if each.requires_grad)
    layout = _layout(options, setup)
    fixed = weight_bytes(trained, sum(sizes) - trained, max(sizes), layout)
    tokens = _tokens_in_a_pass(task)
    learners = [x for x in task.modules() if isinstance(x, Backbone) and _learns(x)]
    passing = sum(
        activation_bytes(x.architecture, tokens, setup.dtype.itemsize, x.activation_checkpointing)
        for x in learners
    )
    console.info(f"Parameters: {trained:,} trainable of {sum(sizes):,}.")
    console.info(
        f"Memory for a rank, estimated: {_size(fixed)} for weights, gradients and the optimizer, "
        f"and {_size(passing)} for a pass of {tokens:,} tokens."
    )
    console.info(
        f"Run: {plan.steps:,} steps of {plan.order.global_batch_size} records at a peak rate of "
        f"{plan.optim.lr:g}, on {trainer.world_size} {device.type} device(s) with "
        f"{kernel}."
    )
    if layout.weight_bytes < 4 and not layout.master_weights:
        console.info("The weights have no fp32 copy, so small updates will round away.", "yellow")


def _learns(model: Backbone) -> bool:
    return any(each.requires_grad for each in model.parameters())


def _layout(options: RunOptions, setup: Setup) -> Layout:
    zero = setup.zero
    return Layout(
        setup.trainer.world_size,
        setup.stage,
        options.optim.name,
        setup.weight_dtype.itemsize,
        master_weights=zero is not None and options.optim.name not in FUSED_BACKWARD_OPTIMIZERS,
        offload_optimizer=bool(zero and zero.offloads("optimizer")),
        offload_weights=bool(zero and zero.offloads("param")),
    )


def _tokens_in_a_pass(task: Task) -> int:
    train, order = task.plan.data.train, task.plan.order
    sample = [train[index] for index in range(0, len(train), len(train) // 1000 + 1)]
    usual = round(order.batch_size * mean(map(task.most_tokens, sample)))
    return min(usual, order.max_tokens or usual)


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"

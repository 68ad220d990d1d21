"""TRL's names for our options, so that typing one of them suggests ours."""

from collections.abc import Container

# Where a name has several, the first that the command has is meant.
TRL_NAMES = {
    "model_name_or_path": "model.base",
    "gradient_checkpointing": "model.activation_checkpointing",
    "torch_compile": "model.compile",
    "use_peft": "adapter.kind",
    "lora_r": "adapter.rank",
    "lora_alpha": "adapter.alpha",
    "lora_target_modules": "adapter.targets",
    "chat_template_path": "data.chat_template",
    "dataset_name": "data.train",
    "dataset_train_split": "data.train",
    "dataset_test_split": "data.val",
    "per_device_train_batch_size": "data.batch_size",
    "per_device_eval_batch_size": "data.batch_size",
    "learning_rate": "optim.lr",
    "lr_scheduler_type": "optim.schedule",
    "warmup_steps": "optim.warmup",
    "warmup_ratio": "optim.warmup",
    "optim_args": "optim.args",
    "adam_beta1": "optim.betas",
    "adam_beta2": "optim.betas",
    "adam_epsilon": "optim.eps",
    "num_train_epochs": "trainer.max_epochs",
    "gradient_accumulation_steps": "trainer.accumulate_grad_batches",
    "max_grad_norm": "trainer.gradient_clip_val",
    "bf16": "trainer.precision",
    "fp16": "trainer.precision",
    "use_cpu": "trainer.accelerator",
    "deepspeed": "trainer.strategy",
    "fsdp": "trainer.strategy",
    "eval_steps": "trainer.val_check_interval",
    "eval_strategy": "trainer.val_check_interval",
    "logging_steps": "trainer.log_every_n_steps",
    "report_to": "trainer.logger",
    "disable_tqdm": "trainer.enable_progress_bar",
    "save_steps": "checkpoint.every",
    "save_strategy": "checkpoint.every",
    "save_total_limit": "checkpoint.keep",
    "load_best_model_at_end": "checkpoint.keep_best",
    "resume_from_checkpoint": "resume",
    "center_rewards_coefficient": "rm.centering",
    "loss_type": "dpo.loss grpo.method",
    "beta": "dpo.beta grpo.kl_coef ppo.kl_coef",
    "reward_funcs": "reward.function",
    "reward_model_name_or_path": "reward.model",
    "reward_model_path": "reward.model",
    "reward_weights": "reward.weights",
    "max_completion_length": "sampling.max_new_tokens",
    "response_length": "sampling.max_new_tokens",
    "stop_token_id": "sampling.stop_tokens",
    "ds3_gather_for_generation": "generation.copy_weights",
    "num_generations": "grpo.samples ppo.samples",
    "num_iterations": "grpo.epochs ppo.epochs",
    "num_ppo_epochs": "ppo.epochs",
    "num_mini_batches": "grpo.minibatches ppo.minibatches",
    "epsilon": "grpo.clip ppo.clip",
    "cliprange": "grpo.clip ppo.clip",
    "cliprange_value": "ppo.value_clip",
    "vf_coef": "ppo.value_coef",
    "missing_eos_penalty": "grpo.no_stop_penalty ppo.no_stop_penalty",
}


def trl_hint(name: str, options: Container[str]) -> str:
    """A sentence that offers our option for TRL's, or nothing."""
    name = name.replace("-", "_")
    ours = next((option for option in TRL_NAMES.get(name, "").split() if option in options), None)
    return f" Did you mean {ours}? That is what TRL calls {name}." if ours else ""

# Fine-tunes a 7B RWKV-7 on one node with 8 GPUs of 40 GB or more.
# Add --model.base FILE and --data.train FILE.
# The memory use is calculated as in docs/scaling.md. This config has not been run.
model:
  activation_checkpointing: true
data:
  template: chat
  max_length: 4096
  batch_size: 16
  max_tokens: 16384
  val_fraction: 0.01
optim:
  lr: 1.0e-5
  weight_decay: 0.01
trainer:
  devices: 8
  strategy: deepspeed_stage_3
  precision: bf16-mixed
  max_epochs: 2
  val_check_interval: 0.25
checkpoint:
  every: 200
output_dir: runs/sft

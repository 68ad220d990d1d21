# GRPO on maths problems, for RWKV-7 2.9B with LoRA, on one 24 GB GPU.
# Add --data.train FILE, whose rows have a prompt and an answer.
#   pip install "rwkv_rlhf[hf,math]"
# `rwkv-rlhf plan` calculates that it fits. These are usual values: they have not been tuned, or
# run, on a GPU or on the released weights.
model:
  base: BlinkDL/rwkv7-g1/rwkv7-g1k-2.9b-20260930-ctx25600.pth
adapter:
  kind: lora
data:
  template: chat
  batch_size: 8
  val_fraction: 0.01
reward:
  function: math
sampling:
  thinking: true
  max_new_tokens: 16384
  temperature: 1.0
grpo:
  iterations: 200
  samples: 8
optim:
  schedule: constant
  warmup: 10
trainer:
  val_check_interval: 50
  log_every_n_steps: 1
checkpoint:
  every: 10
output_dir: runs/grpo

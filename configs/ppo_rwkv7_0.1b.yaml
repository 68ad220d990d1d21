# PPO on a GPU, with the models from sft_rwkv7_0.1b.yaml and rm_rwkv7_0.1b.yaml, so run those first.
# Add --data.train FILE.
# These are usual values: they have not been tuned, or run, on the released weights.
model:
  base: runs/sft/final
reward:
  model: runs/rm/final
data:
  max_length: 1024
  batch_size: 8
  val_fraction: 0.01
sampling:
  max_new_tokens: 256
ppo:
  iterations: 500
  samples: 2
  minibatches: 2
optim:
  lr: 3.0e-6
  schedule: linear
  warmup: 10
trainer:
  accumulate_grad_batches: 8
  precision: bf16-mixed
  val_check_interval: 100
  log_every_n_steps: 1
checkpoint:
  every: 50
output_dir: runs/ppo

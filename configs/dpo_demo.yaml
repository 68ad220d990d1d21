# Trains the model from sft_demo.yaml with DPO on synthetic preferences, with no reward model.
model:
  base: runs/demo/sft/final
data:
  train: bundled:demo/pairs.jsonl
  val_fraction: 0.15
  batch_size: 16
dpo:
  beta: 0.5
optim:
  lr: 1.0e-4
trainer:
  accelerator: cpu  # a GPU would take longer to compile this model than a CPU takes to train it
  devices: 1
  max_epochs: 1
  val_check_interval: 0.25
  log_every_n_steps: 4
output_dir: runs/demo/dpo

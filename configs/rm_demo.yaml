# Trains a tiny RWKV-7 reward model to prefer helpful customer service replies, on synthetic data.
model:
  tokenizer: bytes
data:
  train: bundled:demo/pairs.jsonl
  template: chat
  val_fraction: 0.15
  batch_size: 16
optim:
  lr: 2.0e-3
rm:
  centering: 0.01
trainer:
  accelerator: cpu  # a GPU would take longer to compile this model than a CPU takes to train it
  devices: 1
  max_epochs: 2
  val_check_interval: 0.25
  log_every_n_steps: 4
output_dir: runs/demo/rm

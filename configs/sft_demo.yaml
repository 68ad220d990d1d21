# Trains a tiny RWKV-7 from scratch on synthetic customer service replies, both kind and unkind.
model:
  tokenizer: bytes
data:
  train: bundled:demo/replies.jsonl
  template: chat
  batch_size: 16
optim:
  lr: 4.0e-3
trainer:
  accelerator: cpu  # a GPU would take longer to compile this model than a CPU takes to train it
  devices: 1
  max_epochs: 4
  log_every_n_steps: 5
output_dir: runs/demo/sft

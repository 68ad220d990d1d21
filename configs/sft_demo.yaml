# A tiny RWKV-7 learns to answer as a shop does, kindly or not. The data is synthetic.
model:
  tokenizer: bytes
data:
  train: bundled:demo/replies.jsonl
  template: chat
  batch_size: 16
optim:
  lr: 4.0e-3
trainer:
  devices: 1
  max_epochs: 4
  log_every_n_steps: 5
output_dir: runs/demo/sft

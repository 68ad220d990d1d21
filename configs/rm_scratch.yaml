# Trains a small RWKV-7 reward model from scratch on your data, on a CPU. Add --data.train FILE.
# The model is the default: 2 layers of width 128, with the World tokenizer.
data:
  batch_size: 64
optim:
  lr: 1.0e-3
trainer:
  max_epochs: 2
  val_check_interval: 0.5
output_dir: runs/rm

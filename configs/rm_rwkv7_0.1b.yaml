# Trains a reward model from the smallest released RWKV-7, on a GPU. Add --data.train FILE.
# These are usual values: they have not been tuned, or run, on the released weights.
model:
  base: BlinkDL/rwkv7-g1/rwkv7-g1d-0.1b-20260129-ctx8192.pth
data:
  template: chat
  max_length: 2048
  batch_size: 8
optim:
  lr: 2.0e-5
  weight_decay: 0.01
rm:
  centering: 0.01
trainer:
  max_epochs: 1
  accumulate_grad_batches: 4
  precision: bf16-mixed
  val_check_interval: 0.25
output_dir: runs/rm

# Trains a reward model from RWKV-7 13.3B with LoRA on a base in NF4, on one 24 GB GPU.
# Add --data.train FILE.
#   pip install "rwkv_rlhf[hf,quantization]"
# `rwkv-rlhf plan` calculates that it fits. These are usual values: they have not been tuned, or
# run, on a GPU or on the released weights.
model:
  base: BlinkDL/rwkv7-g1/rwkv7-g1k-13.3b-20260930-ctx25600.pth
  quantization: nf4
adapter:
  kind: lora
data:
  template: chat
  batch_size: 32
rm:
  centering: 0.01
trainer:
  max_epochs: 1
  val_check_interval: 0.25
checkpoint:
  every: 100
output_dir: runs/rm

# Trains the model from sft_demo.yaml with PPO to answer kindly, using the reward model from
# rm_demo.yaml. The data is synthetic.
model:
  base: runs/demo/sft/final
reward:
  model: runs/demo/rm/final
data:
  train: bundled:demo/prompts.jsonl
  batch_size: 16
sampling:
  max_new_tokens: 80
ppo:
  iterations: 30
  samples: 4
  epochs: 2
  minibatches: 2
  kl_coef: 0.1
optim:
  lr: 2.0e-4
trainer:
  accelerator: cpu  # a GPU would take longer to compile this model than a CPU takes to train it
  devices: 1
  val_check_interval: 10
  log_every_n_steps: 1
output_dir: runs/demo/ppo

"""Trains a language model with PPO against a reward. This script runs `rwkv-rlhf ppo`."""

import sys

from rwkv_rlhf.cli import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])

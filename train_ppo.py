"""Trains a language model against a reward: the same as `rwkv-rlhf ppo`."""

import sys

from rwkv_rlhf.cli import main

if __name__ == "__main__":
    main(["ppo", *sys.argv[1:]])

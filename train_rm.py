"""Trains a reward model. This script runs `rwkv-rlhf rm`."""

import sys

from rwkv_rlhf.cli import main

if __name__ == "__main__":
    main(["rm", *sys.argv[1:]])

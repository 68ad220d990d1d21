"""The measurements of `rwkv-rlhf doctor --benchmark`, which need no model file and no data."""

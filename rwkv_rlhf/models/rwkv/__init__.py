"""The RWKV language model, with one module for each version."""

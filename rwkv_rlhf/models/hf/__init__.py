"""Hugging Face causal language models, behind the same interface as RWKV."""

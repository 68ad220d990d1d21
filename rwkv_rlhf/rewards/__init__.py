"""Reward sources. They score text, so their tokenizers need not match the policy's."""

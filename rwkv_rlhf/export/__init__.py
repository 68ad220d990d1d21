"""Writes a trained RWKV model in the formats of other tools."""

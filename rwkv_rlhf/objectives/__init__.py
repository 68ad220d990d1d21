"""Losses and their statistics, as pure functions of tensors."""

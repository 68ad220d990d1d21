"""Prepares a run: its options, its Trainer, its memory and the placement of its weights."""

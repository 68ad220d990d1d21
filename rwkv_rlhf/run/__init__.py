"""Turns options into a run: the Trainer, its callbacks, and the run folder."""

"""Runs a method: its base LightningModule, the Trainer, checkpoints and the run folder."""

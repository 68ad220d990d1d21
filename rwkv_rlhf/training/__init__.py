"""The training loop that all methods share: the base LightningModule and its update."""

"""What is trained: one LightningModule for each method, all on the loop in `task.py`."""

"""Saves checkpoints and the final model, and checks that a resume is exact."""

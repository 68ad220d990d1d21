"""Manages a training run's output folder, with its logs and plots."""

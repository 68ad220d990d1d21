"""The run folder, with its logs and plots."""

"""Whole tasks, which run on a CPU with `python -m`."""

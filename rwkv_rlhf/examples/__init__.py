"""Complete examples that run on a CPU with `python -m`."""

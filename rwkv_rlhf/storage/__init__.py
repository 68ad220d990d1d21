"""Finds, reads and writes models, checkpoints and the commands' other stored files."""

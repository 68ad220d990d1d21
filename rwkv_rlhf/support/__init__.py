"""Small helpers that every layer shares. They import nothing heavy, so `--help` is quick."""

"""Every option, as typed dataclasses. Imports nothing heavy, so that `--help` is quick."""

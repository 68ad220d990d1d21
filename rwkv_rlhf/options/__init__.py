"""Defines the options as typed dataclasses, without heavy imports, so that `--help` is quick."""

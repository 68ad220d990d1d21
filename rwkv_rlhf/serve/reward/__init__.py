"""Serves a reward model's scores."""

"""Serves a reward model, a language model or the labelling page over HTTP."""

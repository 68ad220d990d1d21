"""Serves a language model through OpenAI's chat completions API."""

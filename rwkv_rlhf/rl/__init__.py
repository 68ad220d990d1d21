"""Turns prompts into rollouts, for the methods that learn from their own replies."""

"""GRPO and RLOO."""

"""Runs the user's tools and environments for the model. Model output is never executed as code."""

from rwkv_rlhf.tools.toolset import Toolset, load_toolset

__all__ = ["Toolset", "load_toolset"]

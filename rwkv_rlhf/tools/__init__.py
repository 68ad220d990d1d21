"""Runs the user's tools and environments. It never runs what a model wrote."""

from rwkv_rlhf.tools.toolset import Toolset, load_toolset

__all__ = ["Toolset", "load_toolset"]

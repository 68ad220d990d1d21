"""Finds a reply's final answer, and compares it with the right one."""

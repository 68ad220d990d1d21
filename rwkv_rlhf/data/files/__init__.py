"""Reads files and data sets as rows."""

"""Turns records into cached token ids, and those into batches."""

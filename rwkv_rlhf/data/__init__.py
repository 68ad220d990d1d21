"""Turns data files into records, records into token ids, and those into each step's batches."""

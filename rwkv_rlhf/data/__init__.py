"""From files to records, to token ids, to the batches of each step."""

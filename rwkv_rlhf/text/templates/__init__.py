"""Chat formats, which turn a conversation into the tokens that a model reads."""

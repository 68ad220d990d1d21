"""The web page on which people label which of two replies is better."""

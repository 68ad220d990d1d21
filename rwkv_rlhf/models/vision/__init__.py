"""The vision encoder and the projector, which turn an image into input embeddings."""

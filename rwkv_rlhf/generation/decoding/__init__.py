"""The generation engine: continuous batching, prefill, and the decoding step."""

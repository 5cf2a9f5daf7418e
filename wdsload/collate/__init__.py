"""Decoded samples to batches of arrays."""

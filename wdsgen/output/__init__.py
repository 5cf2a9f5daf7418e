"""Samples to shards, and shards to a dataset that appears whole or not at all."""

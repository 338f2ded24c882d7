"""Checkpoints in, canonical graphs or foreign programs out."""

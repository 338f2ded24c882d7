"""Loads bundles and runs them in batches."""

"""Scores a CSV file with a model, in process."""

"""Keras models of every era, read without Keras."""

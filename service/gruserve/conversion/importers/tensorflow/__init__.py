"""Keras checkpoints that need TensorFlow: its own containers, and layers that exist only as code."""

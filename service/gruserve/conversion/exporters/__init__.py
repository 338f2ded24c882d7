"""Canonical graphs in; ONNX, SavedModel and Keras files out."""

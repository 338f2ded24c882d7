"""Translates the ONNX graph of a bundle into a TensorFlow SavedModel."""

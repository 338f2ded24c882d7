"""Keeps a foreign ONNX graph, and fits it to the contract of a bundle."""

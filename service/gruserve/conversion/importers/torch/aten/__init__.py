"""Writes the recorded operators of PyTorch as ONNX nodes."""

"""Converts GRU checkpoints exactly, and serves them with their state."""

import os

# onnxruntime reads this as it is imported; its own switch comes too late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

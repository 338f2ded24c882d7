"""The model.py of both Triton models: `step`, behind the sequence batcher, and `predict`, behind the dynamic one."""

import numpy as np
import triton_python_backend_utils as backend
from peer_model import PeerModel


class TritonPythonModel:
    def initialize(self, arguments: dict) -> None:
        self.model = PeerModel()
        self.streams = arguments["model_name"] == "step"

    def execute(self, requests: list) -> list:
        x = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        if self.streams:
            y = self.model.step([request.correlation_id() for request in requests], x)
        else:
            y = self.model.predict(x)
        return [backend.InferenceResponse([backend.Tensor("y", row)]) for row in y[:, None]]

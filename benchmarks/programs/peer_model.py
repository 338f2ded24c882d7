"""What every peer serves: gruserve's own model.onnx on onnxruntime, with its states in a dict."""

import os

import numpy as np
import onnxruntime as ort


class PeerModel:
    def __init__(self) -> None:
        options = ort.SessionOptions()
        # One thread costs the least CPU per request, at every size.
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        providers = ["CPUExecutionProvider"]
        if gpu := os.environ["PEER_GPU"]:
            ort.preload_dlls()
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": gpu, "use_tf32": "0"}))
        self.session = ort.InferenceSession(os.environ["PEER_GRAPH"], options, providers=providers)
        if gpu and "CUDAExecutionProvider" not in self.session.get_providers():
            raise RuntimeError("the CUDA provider did not start")
        states = [tensor for tensor in self.session.get_inputs() if tensor.name != "x"]
        self.names = [state.name for state in states]
        self.gives = ["y", *(f"{name}_next" for name in self.names)]
        self.zeros = np.zeros((len(states), states[0].shape[1]), np.float32)
        self.states: dict[int, np.ndarray] = {}

    def step(self, sessions: list[int], x: np.ndarray) -> np.ndarray:
        """x is [sessions, frames, features]."""
        before = np.array([self.states.get(session, self.zeros) for session in sessions])
        y, *after = self.session.run(self.gives, {"x": x, **dict(zip(self.names, before.swapaxes(0, 1), strict=True))})
        self.states.update(zip(sessions, np.stack(after, axis=1), strict=True))
        return y

    def predict(self, x: np.ndarray) -> np.ndarray:
        zeros = np.zeros((len(x), self.zeros.shape[1]), np.float32)
        return self.session.run(["y"], {"x": x, **dict.fromkeys(self.names, zeros)})[0]

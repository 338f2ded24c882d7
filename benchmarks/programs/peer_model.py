"""What every peer serves: gruserve's own model.onnx on onnxruntime, with its states in a dict."""

import json
import os
from collections.abc import Sequence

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
        self.input, *states = self.session.get_inputs()
        self.names = [state.name for state in states]
        self.zeros = [np.zeros(state.shape[1], np.float32) for state in states]
        self.states: dict[int, Sequence[np.ndarray]] = {}
        scalers = json.loads(os.environ["PEER_SCALERS"]).values()
        self.scalers = [(np.float32(each["mean"]), np.float32(each["std"])) for each in scalers]

    def step(self, sessions: list[int], x: np.ndarray) -> np.ndarray:
        """x is [sessions, frames, features]. Several outputs come side by side."""
        if self.scalers:
            x = (x - self.scalers[0][0]) / self.scalers[0][1]
        before = map(np.array, zip(*(self.states.get(session, self.zeros) for session in sessions), strict=True))
        results = self.session.run(None, {self.input.name: x, **dict(zip(self.names, before, strict=True))})
        outputs, after = results[: -len(self.names)], results[-len(self.names) :]
        self.states.update(zip(sessions, zip(*after, strict=True), strict=True))
        y = outputs[0] if len(outputs) == 1 else np.concatenate(outputs, -1).reshape(len(x), -1)
        return y * self.scalers[1][1] + self.scalers[1][0] if self.scalers else y

    def predict(self, x: np.ndarray) -> np.ndarray:
        zeros = {name: np.zeros((len(x), len(h)), np.float32) for name, h in zip(self.names, self.zeros, strict=True)}
        return self.session.run(["y"], {"x": x, **zeros})[0]

"""mosec with one batching worker for each route, and orjson both ways."""

import numpy as np
import orjson
from mosec import Runtime, Server, Worker
from peer_model import PeerModel


class JsonWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = PeerModel()

    def deserialize(self, data: bytes) -> dict:
        return orjson.loads(data)

    def serialize(self, data: np.ndarray) -> bytes:
        return orjson.dumps({"y": data}, option=orjson.OPT_SERIALIZE_NUMPY)


class Step(JsonWorker):
    def forward(self, data: list[dict]) -> list[np.ndarray]:
        x = np.array([body["inputs"] for body in data], np.float32)
        return list(self.model.step([body["session"] for body in data], x))


class Predict(JsonWorker):
    def forward(self, data: list[dict]) -> list[np.ndarray]:
        return list(self.model.predict(np.array([body["inputs"][0] for body in data], np.float32)))


if __name__ == "__main__":
    server = Server()
    server.register_runtime(
        {
            "/step": [Runtime(Step, max_batch_size=64, max_wait_time=2, timeout=60)],
            "/predict": [Runtime(Predict, max_batch_size=32, max_wait_time=2, timeout=60)],
        }
    )
    server.run()

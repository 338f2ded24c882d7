"""What each JSON library costs at the server's three busy jobs: `python -m benchmarks.json_libraries`."""

import json
import timeit

import msgspec
import numpy as np
import orjson

from benchmarks.workload import FEATURES, FRAMES, PREDICT_FRAMES
from gruserve.api import replies, requests
from gruserve.api.float_json import parse_floats
from gruserve.api.schemas import StepRequest
from gruserve.bundle import Tensor
from gruserve.engine.tensors import TensorReader

ROUNDS = 50
CALLS = 20


def main() -> None:
    row = np.ascontiguousarray(FRAMES[:1, :PREDICT_FRAMES])
    step, prediction = replies.dumps({"inputs": row[0, :1], "step": 7}), replies.dumps({"inputs": row})
    read = TensorReader("input", Tensor("x", "float32", ("batch", "time", FEATURES)), batched=True).read
    jobs = {
        "Reading a step, with its keys checked": {
            "msgspec": lambda: requests.read_step(step, 0),
            "orjson": lambda: requests.number_of(requests.read_request(orjson.loads(step), StepRequest), 0),
            "json": lambda: requests.number_of(requests.read_request(json.loads(step), StepRequest), 0),
        },
        f"Reading {PREDICT_FRAMES} frames into an array": {
            "msgspec": lambda: read(msgspec.json.decode(prediction)["inputs"]),
            "orjson": lambda: read(orjson.loads(prediction)["inputs"]),
            "simdjson": lambda: read((parse_floats(prediction) or {})["inputs"]),
            "json": lambda: read(json.loads(prediction)["inputs"]),
        },
        f"Writing {PREDICT_FRAMES} frames from an array": {
            "msgspec": lambda: msgspec.json.encode(row.tolist()),
            "orjson": lambda: replies.dumps(row),
            "json": lambda: json.dumps(row.tolist()),
        },
    }
    libraries = "msgspec", "orjson", "simdjson", "json"
    print(f"| Job | {' | '.join(libraries)} |\n|---|{'--:|' * len(libraries)}")
    for job, ways in jobs.items():
        rounds = [[timeit.timeit(way, number=CALLS) for way in ways.values()] for _ in range(ROUNDS)]
        best_s = dict(zip(ways, np.min(rounds, axis=0), strict=True))
        cells = [f"{best_s[name] / min(best_s.values()):.2f}" if name in ways else "" for name in libraries]
        print(f"| {job} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""What each kind of client sends to each server, and the check of every reply."""

import itertools
import json
import struct
from collections.abc import Callable
from functools import partial

import numpy as np
import orjson

from benchmarks.driver import Lane, drive, frame, post
from benchmarks.servers import Server
from benchmarks.workload import (
    BULK_ROWS,
    FEATURES,
    FRAMES,
    LABELS,
    LONG_FRAMES,
    NAMES,
    OUTPUTS,
    PERIOD,
    PREDICT_FRAMES,
    STREAMS,
    Workload,
    check,
)

FRAME_JSON = [[json.dumps(values).encode() for values in stream] for stream in FRAMES.tolist()]
NAMED_JSON = [[json.dumps(dict(zip(NAMES, frame, strict=True))).encode() for frame in each] for each in FRAMES.tolist()]
TOKEN_JSON = [[b"%d" % (stream * PERIOD + step) for step in range(PERIOD)] for stream in range(STREAMS)]
STEP_REPLY = np.dtype([("step", "<u8"), ("frames", "<u8"), ("y", "<f4", OUTPUTS)])
TRITON_INPUT = b'"inputs":[{"name":"x","datatype":"FP32","shape":[1,%d,32],"data":%b}]'
OUTPUT_OF = {
    "gruserve": lambda reply: reply["outputs"]["y"],
    "Triton": lambda reply: reply["outputs"][0]["data"],
    "mosec": lambda reply: reply["y"],
    "FastAPI": lambda reply: reply["y"],
}

_id_blocks = itertools.count(1_000_000, 1_000_000)


class Traffic:
    """Its sessions live on from round to round. `units` is how many steps or predictions one request holds."""

    units = 1

    def __init__(self, server: Server, workload: Workload, lanes: int) -> None:
        self.server = server
        self.workload = workload
        self.lanes = [Lane(partial(self.request, lane)) for lane in range(lanes)]

    def request(self, lane: int, number: int) -> bytes:
        raise NotImplementedError

    def read(self, replies: list[bytes]) -> np.ndarray:
        """[replies, ..., OUTPUTS]"""
        output_of = OUTPUT_OF[self.server.name]
        documents = list(map(orjson.loads, replies))
        outputs = np.array(list(map(output_of, documents))).reshape(len(replies), -1)
        if "labels" in self.workload.variant and [each["labels"]["y"] for each in documents] != [
            LABELS[place] for place in outputs.argmax(1)
        ]:
            raise AssertionError(f"{self.server.name} gave wrong labels")
        return outputs

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def run(self, goes_on: Callable[[Lane, float], bool], beside: tuple[Lane, ...] = ()) -> float:
        """Returns the server's CPU-µs per unit."""
        cpu_s = drive(self.server, [*self.lanes, *beside], goes_on)
        for index, lane in enumerate(self.lanes):
            numbers = np.arange(lane.count - len(lane.replies), lane.count)
            check(self.server.name, self.read(lane.replies), self.expected(index, numbers))
        return 1e6 * cpu_s / self.units_done()

    def run_for(self, seconds: float) -> float:
        return self.run(lambda _, so_far_s: so_far_s < seconds)

    def run_units(self, units: int) -> float:
        each = -(-units // (self.units * len(self.lanes)))
        return self.run(lambda lane, _: len(lane.replies) < each)

    def units_done(self) -> int:
        return self.units * sum(len(lane.replies) for lane in self.lanes)

    def latencies_us(self) -> np.ndarray:
        return 1e6 * np.concatenate([lane.latencies_s for lane in self.lanes])


class JsonSteps(Traffic):
    """One frame a step. With more sessions than lanes, each lane visits its share in turn."""

    def __init__(self, server: Server, workload: Workload, sessions: int, lanes: int | None = None) -> None:
        super().__init__(server, workload, lanes or sessions)
        self.share = sessions // len(self.lanes)
        self.texts = TOKEN_JSON if workload.takes_tokens else FRAME_JSON
        self.first_id = next(_id_blocks)
        if server.name == "gruserve":
            self._create(sessions)

    def request(self, lane: int, number: int) -> bytes:
        step, turn = divmod(number, self.share)
        session = lane * self.share + turn
        values, session_id = self.texts[session % STREAMS][step % PERIOD], self.first_id + session
        if self.server.name == "gruserve":
            return post(f"/sessions/{session_id}/steps", b'{"inputs":[%b],"step":%d}' % (values, step))
        if self.server.name == "Triton":
            sequence = b'"sequence_id":%d%b' % (session_id, b"" if step else b',"sequence_start":true')
            return post("/v2/models/step/infer", b'{"parameters":{%b},%b}' % (sequence, TRITON_INPUT % (1, values)))
        return post("/step", b'{"session":%d,"inputs":[%b]}' % (session_id, values))

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        steps, turns = np.divmod(numbers, self.share)
        return self.workload.answers(lane * self.share + turns, steps)

    def _create(self, sessions: int) -> None:
        def create(lane: int, number: int) -> bytes:
            return post("/sessions", b'{"id":"%d"}' % (self.first_id + lane * each + number))

        each = sessions // len(self.lanes)
        lanes = [Lane(partial(create, lane)) for lane in range(len(self.lanes))]
        drive(self.server, lanes, lambda lane, _: lane.count < each)


class NamedSteps(JsonSteps):
    """Each frame is an object, by the names of its features."""

    def __init__(self, server: Server, workload: Workload, sessions: int) -> None:
        super().__init__(server, workload, sessions)
        self.texts = NAMED_JSON


class SocketSteps(JsonSteps):
    """A WebSocket for each session, with one binary frame in flight."""

    def __init__(self, server: Server, workload: Workload, sessions: int) -> None:
        super().__init__(server, workload, sessions)
        self.messages = [[frame(values.tobytes()) for values in stream] for stream in FRAMES]
        for session, lane in enumerate(self.lanes):
            lane.websocket_path = f"/sessions/{self.first_id + session}/stream?step={{}}".format

    def request(self, lane: int, number: int) -> bytes:
        return self.messages[lane % STREAMS][number % PERIOD]

    def read(self, replies: list[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(replies), STEP_REPLY)["y"]


class ManySteps(JsonSteps):
    """`WS /stream`: each message holds a numbered step of all its lane's sessions."""

    units = 64

    def __init__(self, server: Server, workload: Workload, lanes: int) -> None:
        super().__init__(server, workload, lanes * self.units, lanes)
        self.sessions = np.arange(lanes * self.units).reshape(lanes, self.units)
        self.ids = [b"\n".join(b"%d" % (self.first_id + session) for session in row) for row in self.sessions]
        self.frames = [FRAMES[row % STREAMS].swapaxes(0, 1).copy() for row in self.sessions]
        self.sizes = struct.pack("<I", 4 * FEATURES) * self.units
        for lane in self.lanes:
            lane.websocket_path = lambda _: "/stream"

    def request(self, lane: int, number: int) -> bytes:
        head = struct.pack("<II", self.units, len(self.ids[lane])) + struct.pack("<q", number) * self.units
        return frame(head + self.sizes + self.ids[lane] + self.frames[lane][number % PERIOD].tobytes())

    def read(self, replies: list[bytes]) -> np.ndarray:
        for reply in replies:
            if (np.frombuffer(reply, "<u4", self.units, 8) != 200).any():
                raise AssertionError(f"a step of /stream was refused: {reply[8 + 8 * self.units :][:500]!r}")
        return np.array([np.frombuffer(reply, STEP_REPLY, offset=8 + 8 * self.units)["y"] for reply in replies])

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        return self.workload.answers(self.sessions[lane], numbers[:, None])


class JsonPredictions(Traffic):
    def __init__(self, server: Server, workload: Workload, lanes: int) -> None:
        super().__init__(server, workload, lanes)
        self.messages = [self.message(stream, PREDICT_FRAMES) for stream in range(STREAMS)]

    def message(self, stream: int, frames: int) -> bytes:
        values = b"[[%b]]" % b",".join(itertools.islice(itertools.cycle(FRAME_JSON[stream]), frames))
        if self.server.name == "Triton":
            return post("/v2/models/predict/infer", b"{%b}" % (TRITON_INPUT % (frames, values)))
        return post("/predict", b'{"inputs":%b}' % values)

    def request(self, lane: int, number: int) -> bytes:
        return self.messages[(lane + number) % STREAMS]

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        return self.workload.answers(lane + numbers, np.array(PREDICT_FRAMES - 1))


class BinaryPredictions(JsonPredictions):
    def message(self, stream: int, frames: int) -> bytes:
        header = json.dumps({"inputs": [self.units, frames, FEATURES]}).encode()
        rows = FRAMES[(stream + np.arange(self.units)) % STREAMS, :frames]
        body = struct.pack("<I", len(header)) + header + rows.tobytes()
        return post("/predict", body, "application/octet-stream")

    def read(self, replies: list[bytes]) -> np.ndarray:
        return np.array(
            [np.frombuffer(reply, "<f4", offset=4 + int.from_bytes(reply[:4], "little")) for reply in replies]
        )


class BulkPredictions(BinaryPredictions):
    units = BULK_ROWS

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        return super().expected(lane, numbers[:, None] + np.arange(self.units)).reshape(len(numbers), -1)


class LongPrediction(JsonPredictions):
    def __init__(self, server: Server, workload: Workload) -> None:
        super().__init__(server, workload, 1)
        self.messages = [self.message(0, LONG_FRAMES)] * STREAMS

    def run_beside(self, steps: Traffic) -> None:
        """The steps go on for exactly as long as the one prediction takes."""
        (long,) = self.lanes
        steps.run(lambda lane, _: not long.replies, beside=(long,))
        check(self.server.name, self.read(long.replies)[0], self.workload.long_answer)

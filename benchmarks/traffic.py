"""What each kind of client sends to each server, and the check of every reply."""

import itertools
import json
import struct
from collections.abc import Callable
from functools import cache, partial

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
    TOP,
    Workload,
    check,
)

GENERATED = 200
STEP_REPLY = np.dtype([("step", "<u8"), ("frames", "<u8"), ("y", "<f4", OUTPUTS)])
TRITON_INPUT = b'"inputs":[{"name":"x","datatype":"FP32","shape":[1,%d,%d],"data":%b}]'
OUTPUT_OF = {
    "gruserve": lambda reply: np.concatenate(list(reply["outputs"].values()), None),
    "Triton": lambda reply: reply["outputs"][0]["data"],
    "mosec": lambda reply: reply["y"],
    "FastAPI": lambda reply: reply["y"],
}

id_blocks = itertools.count(1_000_000, 1_000_000)


@cache
def texts_of(workload: Workload, by_name: bool = False) -> list[list[bytes]]:
    """Each stream's frames, in JSON."""
    values = np.arange(STREAMS * PERIOD).reshape(STREAMS, -1) if workload.takes_tokens else workload.frames
    as_sent = (lambda frame: dict(zip(NAMES, frame, strict=True))) if by_name else (lambda frame: frame)
    return [[json.dumps(as_sent(frame)).encode() for frame in stream] for stream in values.tolist()]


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

    def verify(self, lane: int, numbers: np.ndarray, replies: list[bytes]) -> None:
        check(self.server.name, self.read(replies), self.expected(lane, numbers))

    def run(self, goes_on: Callable[[Lane, float], bool], beside: tuple[Lane, ...] = ()) -> float:
        """Returns the server's CPU-µs per unit."""
        cpu_s = drive(self.server, [*self.lanes, *beside], goes_on)
        for index, lane in enumerate(self.lanes):
            self.verify(index, np.arange(lane.count - len(lane.replies), lane.count), lane.replies)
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

    extras = b""

    def __init__(self, server: Server, workload: Workload, sessions: int, lanes: int | None = None) -> None:
        super().__init__(server, workload, lanes or sessions)
        self.share = sessions // len(self.lanes)
        self.texts = texts_of(workload)
        self.first_id = next(id_blocks)
        if server.name == "gruserve":
            self._create(sessions)

    def request(self, lane: int, number: int) -> bytes:
        step, turn = divmod(number, self.share)
        session = lane * self.share + turn
        values, session_id = self.texts[session % STREAMS][step % PERIOD], self.first_id + session
        if self.server.name == "gruserve":
            return post(f"/sessions/{session_id}/steps", b'{"inputs":[%b],"step":%d%b}' % (values, step, self.extras))
        if self.server.name == "Triton":
            sequence = b'"sequence_id":%d%b' % (session_id, b"" if step else b',"sequence_start":true')
            inputs = TRITON_INPUT % (1, self.workload.frames.shape[-1], values)
            return post("/v2/models/step/infer", b'{"parameters":{%b},%b}' % (sequence, inputs))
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
        self.texts = texts_of(workload, by_name=True)


class TopSteps(JsonSteps):
    extras = b',"top":%d' % TOP

    def verify(self, lane: int, numbers: np.ndarray, replies: list[bytes]) -> None:
        tops = [orjson.loads(reply)["top"]["y"] for reply in replies]
        indices, scores = (np.array([top[key] for top in tops]) for key in ("indices", "scores"))
        check(self.server.name, scores, np.array([self.workload.best_scores(lane, step) for step in numbers]))
        check(self.server.name, scores, self.workload.scores(self.expected(lane, numbers), indices))


class Generations(Traffic):
    """Each `/predict` sends one token. With `among` above 1, the next ones are sampled from so many."""

    units = GENERATED

    def __init__(self, server: Server, workload: Workload, lanes: int, among: int) -> None:
        super().__init__(server, workload, lanes)
        asked = {"frames": GENERATED} | ({"temperature": 0.8, "top_k": among, "seed": 1} if among > 1 else {})
        self.messages = [post("/predict", orjson.dumps({"inputs": [[n]], "generate": asked})) for n in range(STREAMS)]
        self.check_once = cache(lambda *tokens: workload.check_generated(server.name, list(tokens), among))

    def request(self, lane: int, number: int) -> bytes:
        return self.messages[(lane + number) % STREAMS]

    def verify(self, lane: int, numbers: np.ndarray, replies: list[bytes]) -> None:
        rows = np.array([orjson.loads(reply)["generated"] for reply in replies]).reshape(len(replies), GENERATED)
        for number, row in zip(numbers, rows, strict=True):
            self.check_once((lane + number) % STREAMS, *row)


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
        self.frames = [workload.frames[row % STREAMS].swapaxes(0, 1).copy() for row in self.sessions]
        self.sizes = struct.pack("<I", 4 * workload.frames.shape[-1]) * self.units
        for lane in self.lanes:
            lane.websocket_path = lambda _: "/stream"

    def request(self, lane: int, number: int) -> bytes:
        head = struct.pack("<II", self.units, len(self.ids[lane])) + struct.pack("<q", number) * self.units
        return frame(head + self.sizes + self.ids[lane] + self.frames[lane][number % PERIOD].tobytes())

    def read(self, replies: list[bytes]) -> np.ndarray:
        for reply in replies:
            if (np.frombuffer(reply, "<u4", self.units, 8) != 200).any():
                raise AssertionError(f"a step of /stream was refused: {reply[8 + 8 * self.units :][:500]!r}")
        values = np.array([np.frombuffer(reply, "<f4", offset=8 + 8 * self.units) for reply in replies])
        return values.reshape(len(replies), self.units, -1)[..., STEP_REPLY.fields["y"][1] // 4 :]

    def expected(self, lane: int, numbers: np.ndarray) -> np.ndarray:
        return self.workload.answers(self.sessions[lane], numbers[:, None])


class JsonPredictions(Traffic):
    def __init__(self, server: Server, workload: Workload, lanes: int) -> None:
        super().__init__(server, workload, lanes)
        self.messages = [self.message(stream, PREDICT_FRAMES) for stream in range(STREAMS)]

    def message(self, stream: int, frames: int) -> bytes:
        values = b"[[%b]]" % b",".join(itertools.islice(itertools.cycle(texts_of(self.workload)[stream]), frames))
        if self.server.name == "Triton":
            return post("/v2/models/predict/infer", b"{%b}" % (TRITON_INPUT % (frames, FEATURES, values)))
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

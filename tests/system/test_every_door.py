"""The fourth law: random programs of requests, good and bad, through every door and store, against a plain model."""

import copy
import csv
import json
import random
import struct
from dataclasses import dataclass, field

import numpy as np
import pytest

import gruserve
from gruserve.api.bodies import SMALL_BODY_BYTES
from gruserve.cli import main
from tests.support import zoo as models
from tests.support.servers import assert_close, serving, stream_message, stream_replies, to_json

# What each model gives for a whole sequence [time, 3], and the width of that.
SOURCES = {
    "gru": (models.gru, 4),
    "sensors": (lambda x: models.gru((x - models.CENTER) / models.SPREAD) * 2 + 10, 4),
    "strided": (lambda x: x[2::2], 3),
    "windowed": (lambda x: models.ahead(x[None])[0][0], 3),
}
WINDOWS = [None, None, None, 0, False, 0.0, 3, 3.0, np.int64(3), True, -1, 2.5, "3"]
PIPELINED = ("text", "large text", "binary", "stream")
PADDING = b" " * SMALL_BODY_BYTES


@dataclass
class Plain:
    """A session as the manual describes it. `kept` has the inputs and outputs of the steps that can be retried."""

    model: str
    window: int
    frames: list = field(default_factory=list)
    step: int = 0
    kept: dict = field(default_factory=dict)
    expired: bool = False

    def take(self, x, number, pipelined):
        if not is_good(x):
            return "bad_input"
        if number not in (None, self.step):
            first, y = self.kept.get(number, (None, None))
            return (number, y) if np.array_equal(first, x) else "step_conflict"
        before, self.frames = self.frames, [*self.frames, *x]
        y = (
            self.whole(self.frames[-self.window :])
            if self.window
            else self.whole(self.frames)[len(self.whole(before)) :]
        )
        self.kept = (self.kept if pipelined else {}) | {self.step: (x, y)}
        self.step += 1
        return self.step - 1, y

    def whole(self, frames):
        enough = len(frames) >= (2 if self.model == "windowed" else 1)
        return SOURCES[self.model][0](np.array(frames, "float64")) if enough else np.empty((0, 0))


def is_good(x):
    return x.size and x.shape[1] == 3 and np.isfinite(x).all()


def window_meant(model, window):
    if window is None:
        return 3 if model == "windowed" else 0
    if window is True or window in (-1, 2.5, "3"):
        return "bad_input"
    return "not_streamable" if model == "windowed" and not window else int(window)


def assert_same(got, wanted):
    if isinstance(got, str) or isinstance(wanted, str):
        assert got == wanted
    else:
        assert got[0] == wanted[0]
        assert_close(np.ravel(got[1]), np.ravel(wanted[1]))


def in_library(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except gruserve.GruserveError as error:
        return error.code


def from_json(body, read):
    return body.get("code") or read(body)


def step_from_json(body):
    return from_json(body, lambda body: (body["step"], body["outputs"].get("y", [])))


def step_from_binary(message):
    if isinstance(message, str):
        return json.loads(message)["code"] if message.startswith("{") else message
    return struct.unpack_from("<Q", message)[0], np.frombuffer(message, "<f4", offset=16)


class Program:
    """Each session has a twin in the library, which gets whatever is not a retry."""

    def __init__(self, server, library, folder, seed):
        self.server, self.library, self.folder = server, library, folder
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.model = list(SOURCES)[seed % len(SOURCES)]
        self.ids = [f"v2:{self.model}:{seed}-{name}" for name in "abcd"]
        self.sessions, self.twins, self.seen = {}, {}, set()

    def frames(self):
        x = self.numbers.normal(size=(self.rng.choice([1, 1, 2, 5]), 3))
        x = (x * models.SPREAD + models.CENTER if self.model == "sensors" else x).astype("float32")
        fault = self.rng.choice([None] * 12 + ["nan", "inf", "empty", "narrow"])
        if fault in ("nan", "inf"):
            x[-1, 1] = float(fault)
        return {"empty": x[:0], "narrow": x[:1, :2]}.get(fault, x)

    def absence(self, id):
        plain = self.sessions.get(id)
        return "unknown_session" if plain is None else "session_expired" if plain.expired else None

    def infer(self, x, id=None, **parameters):
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, *x.shape]}
        parameters = parameters | {"sequence_id": id.rpartition(":")[2]} if id else None
        path, request = f"/v2/models/{self.model}/infer", {"parameters": parameters}
        if self.rng.random() < 0.5:
            body = self.server.post(path, request | {"inputs": [tensor | {"data": x.ravel(), "parameters": None}]}).body
        else:
            head = to_json(request | {"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
            body = self.server.post(path, head + x.tobytes(), {"Inference-Header-Content-Length": len(head)}).body
        return from_json(body, lambda body: (body["parameters"].get("step"), [y["data"] for y in body["outputs"]]))

    def open(self, id):
        window = self.rng.choice(WINDOWS)
        wanted = window_meant(self.model, window)
        twin = in_library(self.library[self.model].stream, window=window)
        assert twin == wanted if isinstance(wanted, str) else isinstance(twin, gruserve.Stream)
        if not isinstance(wanted, str) and not self.absence(id):
            wanted = "session_exists"
        x = self.frames()
        by_v2 = is_good(x) and self.rng.random() < 0.5
        if by_v2:
            got = self.infer(x, id, sequence_start=True, window=window)
        else:
            body = self.server.post("/sessions", {"model": self.model, "id": id, "window": window}).body
            got = from_json(body, lambda body: body.get("window", 0))
        if not isinstance(wanted, str):
            self.sessions[id], self.twins[id] = Plain(self.model, wanted), twin
        if by_v2 and not isinstance(wanted, str):
            assert_same(got, self.expect(id, x, None, "v2"))
        else:
            assert got == wanted

    def draw_step(self, id):
        plain = self.sessions.get(id) or Plain(self.model, 0)
        earlier = self.rng.randint(max(0, plain.step - 3), plain.step)
        number = self.rng.choice([None, None, plain.step, plain.step, plain.step + 1, earlier, earlier])
        return (plain.kept[number][0] if number in plain.kept and self.rng.random() < 0.7 else self.frames()), number

    def expect(self, id, x, number, door):
        plain = self.sessions.get(id)
        is_next = not self.absence(id) and number in (None, plain.step)
        wanted = self.absence(id) or plain.take(x, number, door in PIPELINED)
        if is_next:
            got = in_library(self.twins[id].step, x if self.rng.random() < 0.5 else x.tolist())
            assert_same(got if isinstance(got, str) else (got.step, got.get("y", [])), wanted)
        self.seen.add(wanted if isinstance(wanted, str) else "applied" if is_next else "replayed")
        return wanted

    def step(self, id):
        x, number = self.draw_step(id)
        door = self.rng.choice(["http", "large http", "asgi", "v2", "text", "large text", "binary"])
        if door == "v2" and self.absence(id) and not is_good(x):
            # With two faults, either may be named.
            door = "http"
        stated = number if number is None or self.rng.random() < 0.5 else float(number)
        body = to_json({"inputs": x, "step": stated}).encode() + (PADDING if "large" in door else b"")
        if door == "v2":
            got = self.infer(x, id, step=stated)
        elif door in PIPELINED:
            query = f"?step={stated}" if door == "binary" and number is not None else ""
            with self.server.socket(f"/sessions/{id}/stream{query}") as socket:
                if not self.absence(id):
                    socket.send(x.tobytes() if door == "binary" else body.decode())
                message = socket.recv()
            got = step_from_binary(message) if door == "binary" else step_from_json(json.loads(message))
        else:
            headers = {"Connection": "close"} if door == "asgi" else {}
            got = step_from_json(self.server.post(f"/sessions/{id}/steps", body, headers).body)
        assert_same(got, self.expect(id, x, number, door))

    def step_many(self, _):
        steps, wanted = [], []
        for id in self.rng.choices(self.ids, k=self.rng.choice([1, 3, 20])):
            x, number = self.draw_step(id)
            steps.append((id, -1 if number is None else number, x.tobytes()))
            wanted.append(self.expect(id, x, number, "stream"))
        with self.server.socket("/stream") as socket:
            socket.send(stream_message(steps))
            for reply, one in zip(stream_replies(socket.recv()), wanted, strict=True):
                assert_same(step_from_binary(reply), one)

    def call(self, method, id, route="", body=None, refusal=None):
        reply = self.server.call(method, f"/sessions/{id}{route}", body)
        assert (reply.body["code"] if reply.status >= 300 else None) == (self.absence(id) or refusal)
        return reply if reply.status < 300 else None

    def describe(self, id):
        if reply := self.call("GET", id):
            assert reply.body["step"] == self.sessions[id].step == self.twins[id].next_step

    def reset(self, id):
        if self.call("POST", id, "/reset"):
            self.sessions[id].frames = []
            self.twins[id].reset()

    def fork(self, id):
        other = self.rng.choice(self.ids)
        if self.call("POST", id, "/fork", {"id": other}, None if self.absence(other) else "session_exists"):
            self.sessions[other], self.twins[other] = copy.copy(self.sessions[id]), self.twins[id].fork()
            self.sessions[other].kept = {}

    def move_state(self, id):
        other = self.rng.choice(self.ids)
        if reply := self.call("GET", id, "/state"):
            state = self.twins[id].state()
            for name, tensor in state.tensors.items():
                assert_close(np.ravel(reply.body["state"][name]), tensor.ravel())
            alike = other not in self.sessions or self.sessions[other].window == self.sessions[id].window
            if self.call("PUT", other, "/state", reply.body, None if alike else "bad_input"):
                self.sessions[other].frames = self.sessions[id].frames
                self.twins[other].restore(state)

    def delete(self, id):
        x = self.frames()
        if is_good(x) and self.rng.random() < 0.5:
            assert_same(self.infer(x, id, sequence_end=True), self.expect(id, x, None, "v2"))
        else:
            self.call("DELETE", id)
        if not self.absence(id):
            del self.sessions[id]

    def idle(self):
        self.server.clock.now += 3601
        for plain in self.sessions.values():
            plain.expired = True

    def predict(self, _):
        x = self.frames()
        good = is_good(x) and len(x) >= (2 if self.model == "windowed" else 1)
        wanted = (None, SOURCES[self.model][0](x.astype("float64"))) if good else "bad_input"
        request = to_json({"model": self.model, "inputs": [x]}).encode()
        head = to_json({"model": self.model, "inputs": [1, *x.shape]}).encode()
        binary = struct.pack("<I", len(head)) + head + x.tobytes()
        for body in request, request + b" " * 4096, request + PADDING:
            assert_same(from_json(self.server.post("/predict", body).body, lambda b: (None, b["outputs"]["y"])), wanted)
        for _ in "unplanned", "planned":
            body = self.server.post("/predict", binary, {"Content-Type": "application/octet-stream"}).body
            start = 4 + struct.unpack_from("<I", body)[0] if isinstance(body, bytes) else 0
            assert_same((None, np.frombuffer(body, "<f4", offset=start)) if start else body["code"], wanted)
        body = self.server.post(f"/v1/models/{self.model}:predict", {"instances": [x]}).body
        assert_same(from_json(body, lambda body: (None, body["predictions"])), wanted)
        assert_same(self.infer(x), wanted)
        got = in_library(self.library[self.model].predict, x[None])
        assert_same(got if isinstance(got, str) else (None, got.output), wanted)

    def score(self, _):
        window, x = self.rng.choice(WINDOWS[:-1]), np.concatenate([x for _ in range(8) if is_good(x := self.frames())])
        file, output = self.folder / "in.csv", self.folder / "out.csv"
        np.savetxt(file, x, "%.17g", ",", header="a,b,c", comments="")
        flags = [] if window is None else [f"--window={to_json(window)}"]
        source = self.server.context.catalog.current(self.model).folder
        code = main(["predict", str(source), str(file), "--output", str(output), "--device", "cpu", *flags])
        if (meant := window_meant(self.model, window)) == "bad_input":
            assert code == 2
        elif meant != "not_streamable":
            plain, width = Plain(self.model, meant), SOURCES[self.model][1]
            wanted = [y[-1] for frame in x if len(y := plain.take(frame[None], None, False)[1])]
            rows = list(csv.reader(output.read_text().splitlines()))[1:]
            assert_close([[float(cell) for cell in row[-width:]] for row in rows], wanted)

    def run(self):
        weights = {self.step: 20, self.step_many: 5, self.open: 8, self.predict: 2, self.score: 1, self.delete: 2}
        weights |= {self.describe: 1, self.reset: 2, self.fork: 3, self.move_state: 3}
        for action in [self.open] * 4 + self.rng.choices(list(weights), weights.values(), k=100):
            action(self.rng.choice(self.ids))
        self.idle()
        for action in self.rng.choices(list(weights), weights.values(), k=20):
            action(self.rng.choice(self.ids))


@pytest.fixture(scope="module")
def library(zoo):
    return {name: gruserve.load(zoo / name, device="cpu") for name in SOURCES}


def test_every_door_gives_the_same_answer_or_the_same_refusal(zoo, store, library, tmp_path):
    seen = set()
    with serving(*(zoo / name for name in SOURCES), **store) as server:
        for seed in range(8):
            program = Program(server, library, tmp_path, seed)
            program.run()
            seen |= program.seen
    assert seen == {"applied", "replayed", "bad_input", "step_conflict", "unknown_session", "session_expired"}

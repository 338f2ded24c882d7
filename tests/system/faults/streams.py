"""Clients that stream numbered steps over every transport, send again what was not answered, and check every reply.

They retry only what the manual says to retry. Any other answer, such as a 404 or a 409, is a failure.
"""

import json
import random
import struct
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException

import numpy as np
from websockets.exceptions import WebSocketException

from tests.support import bundles
from tests.support.servers import PATIENCE_S, Client, assert_close, eventually, read_reply, to_json

REPLAY_WINDOW = 16
SESSIONS_PER_WRITER = 4
UNAVAILABLE = (502, 503)


class Unavailable(Exception):
    pass


def accepted(status, body):
    if status in UNAVAILABLE:
        raise Unavailable
    assert status < 300, body
    return body


class Stream:
    """One session: what was sent, what came back, and what a float64 NumPy GRU makes of it."""

    def __init__(self, name, seed):
        self.name, self.path = name, f"/sessions/{name}"
        self.rng = np.random.default_rng(seed)
        self.weights_seed = None
        self.steps, self.outputs = [], []
        self.state = None

    @property
    def unanswered(self):
        return range(len(self.outputs), len(self.steps))

    def add_steps(self, count):
        for length in self.rng.integers(1, 4, count):
            self.steps.append(self.rng.normal(size=(length, bundles.FEATURES)).astype("<f4"))

    def take(self, number, outputs):
        assert number == len(self.outputs), f"{self.name} got the reply to step {number}, not {len(self.outputs)}"
        wanted = bundles.evaluate(self.weights_seed, self.steps[number][None], self.state)
        assert_close(outputs, wanted[0])
        self.state = wanted[:, -1]
        self.outputs.append(outputs)

    def take_message(self, message):
        if isinstance(message, bytes):
            self.take(*read_reply(message))
        else:
            reply = json.loads(message)
            self.take_json(accepted(reply.get("status", 200), reply))

    def take_json(self, reply):
        self.take(reply["step"], reply["outputs"]["y"])

    def check_against_one_long_call(self, client):
        frames, version = np.concatenate(self.steps)[None], bundles.version(self.weights_seed)
        wanted = bundles.evaluate(self.weights_seed, frames)
        assert_close(np.concatenate(self.outputs), wanted[0])
        assert_close(ask(client, "POST", "/predict", {"version": version, "inputs": frames})["outputs"]["y"], wanted)
        session = ask(client, "GET", self.path)
        assert (session["step"], session["version"]) == (len(self.steps), version), session
        assert_close(ask(client, "GET", f"{self.path}/state")["state"]["h"], wanted[0, -1])


def ask(client, method, path, body=None):
    return accepted(*client.call(method, path, body)[:2])


def over_http(client, streams, rng):
    for stream in streams:
        for number in stream.unanswered:
            body = {"inputs": stream.steps[number], "step": number}
            stream.take_json(ask(client, "POST", f"{stream.path}/steps", body))


def over_own_sockets(client, streams, rng):
    for stream in streams:
        if numbers := stream.unanswered:
            with client.socket(f"{stream.path}/stream?step={numbers[0]}", close_timeout=1) as socket:
                for number in numbers:
                    frames = stream.steps[number]
                    socket.send(frames.tobytes() if rng.random() < 0.5 else to_json({"inputs": frames}))
                for _ in numbers:
                    stream.take_message(socket.recv(PATIENCE_S))


def over_one_socket(client, streams, rng):
    steps = [(stream, number) for stream in streams for number in stream.unanswered]
    count, ids = len(steps), "\n".join(stream.name for stream, _ in steps).encode()
    bodies = [stream.steps[number].tobytes() for stream, number in steps]
    head = struct.pack(f"<II{count}q{count}I", count, len(ids), *(number for _, number in steps), *map(len, bodies))
    with client.socket("/stream", close_timeout=1) as socket:
        socket.send(head + ids + b"".join(bodies))
        reply = socket.recv(PATIENCE_S)
    if isinstance(reply, str):
        accepted(json.loads(reply)["status"], reply)
    fields = struct.unpack_from(f"<{2 * count}I", reply, 8)
    start = 8 + 8 * count
    for (stream, _), status, size in zip(steps, fields[:count], fields[count:], strict=True):
        stream.take_message(accepted(status, reply[start : start + size]))
        start += size


TRANSPORTS = {"HTTP": over_http, "a session's WebSocket": over_own_sockets, "WS /stream": over_one_socket}


class Writer:
    """Streams a few sessions until the traffic ends. Each try goes to a port picked at random."""

    def __init__(self, traffic, index):
        self.traffic = traffic
        self.rng = random.Random(f"{traffic.seed} {index}")
        self.streams = [Stream(f"s{index}-{n}", [traffic.seed, index, n]) for n in range(SESSIONS_PER_WRITER)]
        self.counts = Counter()
        self.rounds = 0

    def run(self):
        for stream in self.streams:
            self._persist(self._create, stream, self.traffic.oldest_served)
        transports = deque(self.rng.sample(list(TRANSPORTS), len(TRANSPORTS)))
        while not self.traffic.ending.wait(self.rng.uniform(0, 2 * self.traffic.pause_s)):
            transports.rotate()
            self._round(transports[0])
        for stream in self.streams:
            self._persist(stream.check_against_one_long_call)
            self.counts["sessions equal to one long call"] += 1

    def _round(self, transport):
        for stream in self.streams:
            stream.add_steps(self.rng.randint(1, 3 if transport == "HTTP" else REPLAY_WINDOW))
            self.counts[f"steps over {transport}"] += len(stream.unanswered)
        tries = 0

        def send(client):
            nonlocal tries
            if (tries := tries + 1) > 1:
                self._check_step_counts(client)
            TRANSPORTS[transport](client, self.streams, self.rng)

        self._persist(send)
        self.rounds += 1

    def _create(self, client, stream, oldest_served):
        reply = client.post("/sessions", {"id": stream.name})
        session = ask(client, "GET", stream.path) if reply.status == 409 else accepted(reply.status, reply.body)
        served = {bundles.version(seed): seed for seed in range(oldest_served, self.traffic.newest_written + 1)}
        assert session["step"] == 0 and session["version"] in served, session
        stream.weights_seed = served[session["version"]]

    def _check_step_counts(self, client):
        for stream in self.streams:
            applied = ask(client, "GET", stream.path)["step"]
            assert len(stream.outputs) <= applied <= len(stream.steps), f"{stream.name} is at step {applied}"
            self.counts["retries of steps that had been applied"] += applied > len(stream.outputs)

    def _persist(self, action, *arguments):
        deadline = time.monotonic() + PATIENCE_S
        while not self.traffic.abandoned:
            try:
                return action(Client(self.rng.choice(self.traffic.ports)), *arguments)
            except TimeoutError:
                raise
            except (Unavailable, OSError, EOFError, HTTPException, WebSocketException) as error:
                assert time.monotonic() < deadline, f"no answer in {PATIENCE_S} s: {error!r}"
                self.counts["tries that failed"] += 1
                time.sleep(self.rng.uniform(0.02, 0.2))
        raise Unavailable


class Traffic:
    """The model is that of `bundles.write_bundle`, with a seed from `oldest_served` to `newest_written`."""

    def __init__(self, ports, seed, pause_s, pool):
        self.ports, self.seed, self.pause_s = ports, seed, pause_s
        self.oldest_served = self.newest_written = 0
        self.ending, self.abandoned = threading.Event(), False
        self.writers, self.futures = [], []
        self._pool = pool

    def grow_to(self, sessions):
        while SESSIONS_PER_WRITER * len(self.writers) < sessions:
            self.writers.append(Writer(self, len(self.writers)))
            self.futures.append(self._pool.submit(self.writers[-1].run))

    def until(self, condition, every_s=0):
        """Like `eventually`, but a writer's failure is raised at once."""

        def holds():
            for future in self.futures:
                if future.done():
                    future.result()
            time.sleep(every_s)
            return condition()

        return eventually(holds)

    def let_every_session_step(self):
        before = [writer.rounds for writer in self.writers]
        self.until(lambda: all(writer.rounds > rounds for writer, rounds in zip(self.writers, before, strict=True)))

    def finish(self):
        self.let_every_session_step()
        self.ending.set()
        for future in self.futures:
            future.result()
        versions = {stream.weights_seed for writer in self.writers for stream in writer.streams}
        return sum((writer.counts for writer in self.writers), Counter({"versions in use": len(versions)}))


@contextmanager
def streaming(ports, seed, pause_s):
    with ThreadPoolExecutor(1000) as pool:
        traffic = Traffic(ports, seed, pause_s, pool)
        try:
            yield traffic
        finally:
            traffic.abandoned = True
            traffic.ending.set()

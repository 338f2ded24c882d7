"""Real servers on free ports: in a thread with a clock that tests can move, or in a process of their own."""

import asyncio
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import Any, NamedTuple

import numpy as np
import pytest
import redis
import uvicorn
from websockets.sync.client import connect

from gruserve.api.app import app_of, load_catalog
from gruserve.api.context import Context
from gruserve.api.server import uvicorn_config
from gruserve.settings import Settings

PATIENCE_S = 60


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def to_json(value):
    return json.dumps(value, default=lambda array: array.tolist())


def assert_close(got, wanted):
    assert np.shape(got) == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, atol=2e-5, rtol=2e-5)


def read_reply(message, width=4):
    """The step and the frames of a binary reply with one float32 output."""
    assert isinstance(message, bytes), message
    step, frames = struct.unpack_from("<QQ", message)
    return step, np.frombuffer(message, "<f4", offset=16).reshape(frames, width)


def stream_message(steps):
    """From (session, number, bytes)."""
    ids = "\n".join(session.rpartition("/")[2] for session, _, _ in steps).encode()
    numbers, bodies = [step[1] for step in steps], [step[2] for step in steps]
    head = struct.pack(f"<II{len(steps)}q{len(steps)}I", len(steps), len(ids), *numbers, *map(len, bodies))
    return head + ids + b"".join(bodies)


def stream_replies(message):
    """Each step's binary reply, or the code of its problem."""
    count = struct.unpack_from("<I", message)[0]
    statuses, sizes = np.frombuffer(message, "<u4", 2 * count, 8).reshape(2, count).tolist()
    start = 8 + 8 * count
    bodies = [message[start : (start := start + size)] for size in sizes]
    return [body if status == 200 else json.loads(body)["code"] for status, body in zip(statuses, bodies, strict=True)]


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any

    @property
    def problem(self):
        assert self.headers["content-type"] == "application/problem+json", self
        assert self.body["status"] == self.status
        return self.status, self.body["code"]


class Client:
    def __init__(self, port, headers=None):
        self.port = port
        self.headers = headers or {}

    def call(self, method, path, body=None, headers=None):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        try:
            data = body if body is None or isinstance(body, bytes) else to_json(body)
            connection.request(method, path, data, self.headers | (headers or {}))
            reply = connection.getresponse()
            data = reply.read()
        finally:
            connection.close()
        parsed = json.loads(data) if "json" in reply.getheader("content-type", "") else data
        return Reply(reply.status, parsed, reply.headers)

    def post(self, path, body=None, headers=None):
        return self.call("POST", path, body, headers)

    def ok(self, method, path, body=None):
        reply = self.call(method, path, body)
        assert reply.status < 300, reply.body
        return reply.body

    def predict(self, model, inputs, **fields):
        return self.ok("POST", "/predict", {"model": model, "inputs": inputs, **fields})

    def session(self, model="gru", **fields):
        return "/sessions/" + self.ok("POST", "/sessions", {"model": model, **fields})["id"]

    def step(self, session, inputs, **fields):
        return self.ok("POST", session + "/steps", {"inputs": inputs, **fields})

    def socket(self, path, **options):
        url = f"ws://127.0.0.1:{self.port}{path}"
        return connect(url, additional_headers=self.headers, proxy=None, max_size=None, **options)

    def metric(self, name):
        lines = self.ok("GET", "/metrics").decode().splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(name))


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now


class Server(Client):
    def __init__(self, port, context, clock):
        super().__init__(port)
        self.context, self.clock = context, clock
        self.loop = None

    def sweep(self):
        asyncio.run_coroutine_threadsafe(self.context.sweep(), self.loop).result(PATIENCE_S)


@contextmanager
def running(config, started=lambda loop: None, port=0):
    """Gives the port of a uvicorn in a thread."""
    server = uvicorn.Server(config)

    async def serve(listener):
        started(asyncio.get_running_loop())
        await server.serve([listener])

    with socket.create_server(("127.0.0.1", port)) as listener:
        runner = asyncio.Runner(loop_factory=config.get_loop_factory())
        thread = threading.Thread(target=lambda: (runner.run(serve(listener)), runner.close()), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive())
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


@contextmanager
def serving(*paths, on_port=0, **options):
    clock = Clock()
    with tempfile.TemporaryDirectory() as bundle_dir:
        settings = Settings(**{"paths": paths, "device": "cpu", "bundle_dir": bundle_dir} | options)
        server = Server(0, Context(settings, load_catalog(settings), clock), clock)
        config = uvicorn_config(settings, app_of(server.context))
        with running(config, lambda loop: setattr(server, "loop", loop), on_port) as server.port:
            yield server


@contextmanager
def serving_apart(*arguments, log, env=None):
    """`gruserve serve` itself. The client has the `process`."""
    command = [sys.executable, "-m", "gruserve", "serve", "--device", "cpu", *map(str, arguments), "--port", "0"]
    variables = os.environ | {"GRUSERVE_BUNDLE_DIR": str(log.parent / "bundles")} | (env or {})
    with log.open("wb") as file, subprocess.Popen(command, stderr=file, env=variables) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return next((json.loads(line)["url"] for line in log.read_text().splitlines() if '"url"' in line), None)

        def ready():
            with suppress(OSError):
                return client.call("GET", "/health/ready").status == 200

        try:
            client = Client(int(eventually(address).rpartition(":")[2]))
            client.process = process
            eventually(ready)
            yield client
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(PATIENCE_S)
            process.kill()


class Redis:
    """A cluster of one node, which refuses any command that spans slots, and which keeps its data when restarted."""

    def __init__(self, folder):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=None)
        self._folder = folder
        self.start()

    def start(self):
        options = {"port": self.port, "bind": "127.0.0.1", "dir": self._folder, "save": "", "appendonly": "yes"}
        options |= {"cluster-enabled": "yes", "cluster-port": free_port()}
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)
        eventually(self._ready)

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE_S)
        self.client.close()

    def _ready(self):
        with suppress(redis.RedisError):
            if not self.client.execute_command("CLUSTER", "SLOTS"):
                self.client.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
            return self.client.get("anything") is None

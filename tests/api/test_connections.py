"""Connections that go silent, that send without waiting, or that close early."""

import gc
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from gruserve.api.uvicorn.http import DirectHttp
from gruserve.api.uvicorn.websocket import DirectSocket
from gruserve.engine.model import Model
from tests.support.servers import assert_close, eventually, serving, stream_message, to_json
from tests.support.wire import connect, frame_of, open_socket, read_frames, read_replies, request_of
from tests.support.zoo import frames, gru

X = frames(1, 11)[0]
CLOSE = frame_of((1000).to_bytes(2), 0x88)
HALF_SENT = [b"", b"POST /predict HTT", b"POST /predict HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"]
WHOLE = [b"GET /health/live HTTP/1.1\r\n\r\n", b"POST /predict HTTP/1.1\r\ncontent-length: 0\r\n\r\n"]


@pytest.fixture
def slow_runs(monkeypatch, caplog):
    """So that the end of a connection arrives before its answer is ready."""
    run = Model.run
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: 0.01)
    monkeypatch.setattr(Model, "run", lambda self, feeds: time.sleep(0.005) or run(self, feeds))
    yield
    assert not caplog.get_records("call")


def ten_steps(server, session, route):
    """A socket, and the bytes to send on it."""
    steps = [frame.tobytes() for frame in X[:10]]
    if route == "/stream":
        steps = [stream_message([(session, -1, step)]) for step in steps]
    return open_socket(server, route.format(session)), b"".join(map(frame_of, steps))


def assert_has_ten_steps(server, session):
    eventually(lambda: server.ok("GET", session)["step"] == 10)
    assert_close(server.step(session, X[10:])["outputs"]["y"], gru(X)[10:])


def read_to_end(connection):
    with connection.makefile("rb") as file:
        return file.read()


def test_a_silent_connection_is_closed_wherever_it_stopped(zoo, monkeypatch):
    monkeypatch.setattr("gruserve.api.server.KEEP_ALIVE_S", 0.1)
    with serving(zoo / "gru") as server:
        for data in [*HALF_SENT, *WHOLE, WHOLE[0] + HALF_SENT[1]]:
            with connect(server) as connection, suppress(ConnectionError):
                connection.sendall(data)
                assert read_to_end(connection).count(b"HTTP/1.1 ") <= 1


def test_a_flood_of_pipelined_requests_is_read_only_as_it_is_answered(server, monkeypatch):
    request = b"GET /health/live HTTP/1.1\r\nx-filler: %b\r\n\r\n" % (b"x" * 20_000)
    waiting, receive = [], DirectHttp.data_received
    monkeypatch.setattr(
        DirectHttp, "data_received", lambda self, data: (waiting.append(len(self.pipeline)), receive(self, data))
    )
    with connect(server) as connection, ThreadPoolExecutor() as pool:
        replies = pool.submit(read_to_end, connection)
        connection.sendall(request * 500 + b"GET /health/live HTTP/1.1\r\nconnection: close\r\n\r\n")
        assert replies.result().count(b"200 OK") == 501
    assert max(waiting) == 0


def test_nothing_holds_on_to_a_closed_websocket(server):
    def connections():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) in (DirectHttp, DirectSocket)]

    earlier = connections()
    for _ in range(5):
        with server.socket("/stream"):
            pass
    eventually(lambda: all(each in earlier for each in connections()))


@pytest.mark.parametrize("route", ["{}/stream", "/stream"])
@pytest.mark.parametrize(
    ("end", "code"),
    [
        (CLOSE, 1000),
        (frame_of(b"", 0x89) + CLOSE, 1000),
        (frame_of(b"", 0x8A) * 10_000 + CLOSE, 1000),
        (b"\x82\xff" + (2**40).to_bytes(8), 1009),
        (b"", None),
    ],
    ids=["close", "ping and close", "close in a later piece", "too large", "shut"],
)
def test_steps_before_the_end_of_a_socket_are_applied_and_answered(server, slow_runs, route, end, code):
    session = server.session()
    connection, steps = ten_steps(server, session, route)
    with connection:
        connection.sendall(steps + end)
        if not end:
            connection.shutdown(socket.SHUT_WR)
        got = [(kind, data) for kind, data in read_frames(connection) if kind != 0x8A]
    assert [kind for kind, _ in got[:10]] == [0x82] * 10
    assert [int.from_bytes(data[:2]) for _, data in got[10:]] == ([code] if code else [])
    assert_has_ten_steps(server, session)


@pytest.mark.parametrize("route", ["{}/stream", "/stream"])
@pytest.mark.parametrize("pongs", [0, 5000])
def test_a_client_that_closes_need_not_wait_for_its_steps(server, slow_runs, route, pongs):
    session = server.session()
    connection, steps = ten_steps(server, session, route)
    with connection:
        connection.sendall(steps + frame_of(b"", 0x8A) * pongs + CLOSE)
    assert_has_ten_steps(server, session)


@pytest.mark.parametrize("count", [1, 10])
@pytest.mark.parametrize("headers", [[], ["origin: http://localhost"]], ids=["direct", "app"])
@pytest.mark.parametrize("rest", HALF_SENT, ids=["nothing", "half a head", "half a body"])
def test_a_client_that_shuts_its_sending_side_gets_its_replies(server, slow_runs, count, headers, rest):
    path = server.session() + "/steps"
    with connect(server) as connection:
        requests = [request_of(path, to_json({"inputs": [frame]}).encode(), *headers) for frame in X[:count]]
        connection.sendall(b"".join(requests) + rest)
        connection.shutdown(socket.SHUT_WR)
        assert_close([json.loads(body)["outputs"]["y"][0] for _, body in read_replies(connection)], gru(X)[:count])

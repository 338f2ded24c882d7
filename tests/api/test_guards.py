import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from gruserve.api.uvicorn.websocket import DirectSocket
from gruserve.engine.model import Model
from tests.support.servers import PATIENCE_S, Client, assert_close, eventually, read_reply, serving, to_json
from tests.support.zoo import frames, gru

X = frames(1, 4)[0]
PREDICT = {"model": "gru", "inputs": [X]}
BROWSER = {"User-Agent": "Mozilla/5.0"}


@pytest.fixture(scope="module")
def locked(zoo):
    with serving(zoo / "gru", api_keys="first, second", allowed_origins="https://App.example/") as server:
        yield server


@pytest.fixture(scope="module")
def tight(zoo):
    limits = {"max_body_bytes": 2000, "max_rows": 3, "max_frames": 20, "max_output_values": 70, "max_queue": 2}
    with serving(zoo / "gru", **limits) as server:
        yield server


def keyed(server, key):
    return Client(server.port, {"Authorization": f"Bearer {key}"})


def raw_request(path, body, method="POST"):
    return f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(2**16), b""))


def test_all_but_health_and_static_files_needs_a_key(locked):
    for client in locked, keyed(locked, "wrong"), keyed(locked, ""):
        for path in "/models", "/metrics", "/openapi.json", "/sessions/a", "/absent":
            assert client.call("GET", path).problem == (401, "unauthorized")
        for path in "/predict", "/sessions", "/sessions/a/steps":
            reply = client.post(path, PREDICT)
            assert (*reply.problem, reply.headers["www-authenticate"]) == (401, "unauthorized", "Bearer")
        with pytest.raises(InvalidStatus, match="401"):
            client.socket("/stream")
    for path in "/health/live", "/health/ready", "/docs", "/docs/swagger-ui.css":
        assert locked.call("GET", path).status == 200
    assert b'"gru"' not in locked.ok("GET", "/docs")
    assert_close(keyed(locked, "second").predict(None, [X])["outputs"]["y"], [gru(X)])


def test_a_session_belongs_to_its_key(locked):
    mine, other = keyed(locked, "first"), keyed(locked, "second")
    session = mine.session(id="shared-name")
    for method, path in [("GET", ""), ("DELETE", ""), ("POST", "/steps"), ("POST", "/fork"), ("GET", "/state")]:
        assert other.call(method, session + path).problem == (404, "unknown_session")
    other.step(other.session(id="shared-name"), X)
    assert mine.ok("GET", session)["step"] == 0


def test_a_browser_gives_its_key_as_a_subprotocol(locked):
    session = keyed(locked, "first").session()
    with locked.socket(session + "/stream", subprotocols=["bearer.first", "gruserve"]) as stream:
        assert stream.subprotocol == "gruserve"
        stream.send(X.tobytes())
        assert_close(read_reply(stream.recv())[1], gru(X))


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"Origin": "http://127.0.0.1:8000", "Host": "127.0.0.1:8000"}, True),
        ({"Origin": "http://[::1]:8000", "Host": "[::1]:8000"}, True),
        ({"Origin": "https://models.example", "Host": "models.example"}, True),
        ({"Host": "models.example"}, True),
        ({"Host": "localhost:8000", **BROWSER}, True),
        ({"Origin": "https://other.example"}, False),
        ({"Origin": "null"}, False),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, False),
        ({"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"}, False),
        ({"Host": "rebound.example:8000", **BROWSER}, False),
    ],
    ids=str,
)
def test_only_pages_of_the_server_itself_may_call(server, headers, allowed):
    for reply in server.post("/predict", PREDICT, headers), server.call("GET", "/models", headers=headers):
        assert reply.status == 200 if allowed else reply.problem == (403, "forbidden_origin")


def test_a_socket_from_another_origin_is_refused(server):
    with pytest.raises(InvalidStatus, match="403"):
        server.socket("/stream", origin="https://other.example")


def test_an_allowed_origin_gets_its_cors_headers(locked):
    origin = {"Origin": "https://app.example"}
    asking = origin | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for reply in (
        locked.call("OPTIONS", "/predict", headers=asking),
        keyed(locked, "first").post("/predict", PREDICT, origin),
    ):
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, "https://app.example")


@pytest.mark.parametrize(
    ("inputs", "limit"),
    [(np.ones((4, 1, 3)), "3"), (np.ones((3, 7, 3)), "20"), (np.ones((1, 19, 3)), "70"), (frames(3, 20), "2000")],
    ids=["rows", "frames", "reply", "body"],
)
def test_a_request_over_a_limit_is_told_the_limit(tight, inputs, limit):
    reply = tight.post("/predict", {"inputs": inputs})
    assert reply.problem == (413, "too_large")
    assert f"limit of {limit}" in reply.body["detail"]


def test_a_step_over_the_limit_of_frames_is_refused(tight):
    assert tight.post(tight.session() + "/steps", {"inputs": np.ones((21, 3))}).problem == (413, "too_large")


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 999999999\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n800\r\n" + b" " * 0x800]
)
def test_a_large_body_is_refused_before_it_has_all_come(tight, rest):
    with socket.create_connection(("127.0.0.1", tight.port), PATIENCE_S) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\n" + rest)
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("route", ["predict", "steps"])
def test_a_full_queue_refuses_at_once_while_the_loop_stays_free(tight, monkeypatch, route):
    go_on, run = threading.Event(), Model.run
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: 0.01)
    monkeypatch.setattr(Model, "run", lambda self, feeds: go_on.wait(PATIENCE_S) and run(self, feeds))
    request = ("/predict", PREDICT) if route == "predict" else (tight.session() + "/steps", {"inputs": X})
    with ThreadPoolExecutor(2) as pool:
        accepted = [pool.submit(tight.post, *request) for _ in range(2)]
        eventually(lambda: tight.metric("gruserve_queue_depth") == 2)
        reply = tight.post(*request)
        go_on.set()
    assert (*reply.problem, reply.headers["retry-after"]) == (503, "overloaded", "1")
    assert [future.result().status for future in accepted] == [200, 200]


def test_pipelined_requests_are_answered_in_order(server):
    session = server.session()
    steps = [raw_request(session + "/steps", to_json({"inputs": [frame]})) for frame in X]
    last = f"GET {session} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode()
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as connection:
        connection.sendall(b"".join(steps) + last)
        assert re.findall(rb'"step":(\d)', read_all(connection)) == [b"0", b"1", b"2", b"3", b"4"]


def test_an_offer_to_upgrade_to_http2_is_declined_and_the_body_read(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    assert_close(server.post("/predict", PREDICT, offer).body["outputs"]["y"], [gru(X)])


def test_headers_without_end_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"POST /predict HTTP/1.1\r\n")
        for _ in range(10_000):
            connection.sendall(b"Padding: " + b"x" * 10_000 + b"\r\n")


def test_a_message_may_come_in_fragments(server):
    with server.socket(server.session() + "/stream") as stream:
        stream.send([X[:1].tobytes(), b"", X[1:].tobytes()])
        assert_close(read_reply(stream.recv())[1], gru(X))


def test_a_client_that_goes_away_leaves_a_whole_step_or_none(server):
    session = server.session()
    request = raw_request(session + "/steps", to_json({"inputs": X[:2]}))
    for sent in request[:-5], request:
        with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as connection:
            connection.sendall(sent)
    eventually(lambda: server.ok("GET", session)["step"])
    assert_close(server.step(session, X[2:], step=1)["outputs"]["y"], gru(X)[2:])


def test_a_flood_that_reads_nothing_is_held_back_and_stalls_no_one(server, monkeypatch):
    connections, made = [], DirectSocket.connection_made
    monkeypatch.setattr(DirectSocket, "connection_made", lambda self, to: (connections.append(self), made(self, to)))
    payload = frames(1, 2000).tobytes()
    frame = b"\x82\xfe" + len(payload).to_bytes(2, "big") + bytes(4) + payload
    upgrade = "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: " + "A" * 22
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE_S) as flood:
        flood.sendall(
            f"GET {server.session('strided')}/stream HTTP/1.1\r\nHost: localhost\r\n{upgrade}==\r\n\r\n".encode()
        )
        assert flood.recv(1000).startswith(b"HTTP/1.1 101")
        flood.settimeout(0.1)
        [held], rest = connections, b""

        def is_held_back():
            nonlocal rest
            with suppress(TimeoutError):
                for _ in range(1000):
                    rest = rest or frame
                    rest = rest[flood.send(rest) :]
            return held.read_paused and not held.writable.is_set()

        eventually(is_held_back)
        assert len(held._unparsed) + sum(len(data) for data, _ in held._inbox) < 2**20
        assert held.transport.get_write_buffer_size() < 2**20
        assert_close(server.step(server.session(), X)["outputs"]["y"], gru(X))


def test_an_unforeseen_failure_is_a_problem_too_and_its_log_holds_no_input(server, monkeypatch, caplog):
    def fail(self, feeds):
        raise ValueError(f"can't take {feeds['x']}")

    session = server.session()
    monkeypatch.setattr(Model, "run", fail)
    x = [[12345, 0, 0]]
    for path, body in ("/predict", {"model": "gru", "inputs": [x]}), (session + "/steps", {"inputs": x}):
        for headers in {}, {"Connection": "close"}:
            assert server.post(path, body, headers).problem == (500, "internal")
    assert len(caplog.records) == 4
    assert "12345" not in caplog.text + "".join(record.traceback for record in caplog.records)

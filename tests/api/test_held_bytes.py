"""The cap on the bytes held for clients, against those that send half or read nothing."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import groupby

import numpy as np
import pytest

from gruserve.api import replies
from gruserve.api.held import HeldBytes, Hold
from gruserve.bundle import Signature, Tensor
from gruserve.engine.model import Model
from tests.support import zoo as models
from tests.support.servers import PATIENCE_S, assert_close, eventually, read_reply, serving, stream_message, to_json
from tests.support.wire import close_code, connect, frame_of, open_socket, read_replies, request_of

MIB = 2**20
WIDTH = 3000
X = models.frames(1, 4)[0]
# Its reply is larger than what the kernel buffers.
LONG = np.ones((800, 3), "f4")
PREDICT = to_json({"inputs": [X]}).encode()
PADDED = PREDICT.ljust(MIB)


def wide(x):
    return [np.tile(x, WIDTH // 3)]


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held") / "gru"
    output, state = Tensor("y", "float32", ("batch", "time", WIDTH)), Tensor("h", "float32", ("batch", 1))
    graph = f"""(float[B, T, 3] x, float[B, 1] h) => (float[B, T, {WIDTH}] y, float[B, 1] h_next) {{
        times = Constant<value_ints = [1, 1, {WIDTH // 3}]>() y = Tile(x, times) h_next = Identity(h) }}"""
    models.write(folder, Signature((models.SEQUENCE,), (output,), (state,)), graph, wide, models.frames())
    return folder


@pytest.fixture
def capped(wide_model, monkeypatch, caplog):
    """Makes a server and a stack for connections. Once they are closed, nothing may be left counted."""
    with ExitStack() as servers, ExitStack() as connections:

        def start(mib):
            server = servers.enter_context(serving(wide_model, max_body_bytes=MIB, max_held_bytes=mib * MIB))
            connections.callback(eventually, lambda: held(server) == 0)
            return server, connections.enter_context

        yield start
    assert not caplog.get_records("call")


def held(server):
    return server.metric("gruserve_held_bytes")


def assert_served(server, body):
    assert_close(server.ok("POST", "/predict", body)["outputs"]["y"], wide(X[None])[0])


def half_a_message(server, fragmented):
    connection = open_socket(server, "/stream")
    connection.sendall(frame_of(bytes(MIB - 1), 0x02) if fragmented else frame_of(bytes(MIB))[:-1])
    return connection


def half_a_body(server, body, *headers):
    connection = connect(server)
    connection.sendall(request_of("/predict", body, *headers)[:-1])
    return connection


@pytest.mark.parametrize("fragmented", [False, True])
def test_half_sent_messages_give_way_with_1013(capped, fragmented):
    server, keep = capped(3)
    hoarders = []
    for count in 1, 2, 3, 3, 3:
        hoarders.append(keep(half_a_message(server, fragmented)))
        if len(hoarders) > 3:
            assert close_code(hoarders.pop(0)) == 1013
        eventually(lambda: held(server) == count * (MIB - 1))  # noqa: B023
    assert_served(server, PADDED)
    assert close_code(hoarders[0]) == 1013


@pytest.mark.parametrize(
    ("body", "headers", "size"),
    [
        (PADDED, [], MIB - 1),
        (gzip.compress(PADDED), ["content-encoding: gzip"], MIB),
        (PREDICT.ljust(MIB // 4), [], MIB // 4),
    ],
    ids=["large", "inflated", "direct"],
)
def test_half_sent_bodies_give_way_with_503(capped, body, headers, size):
    server, keep = capped(2)
    hoarders = []
    while len(hoarders) < 2 * MIB // size:
        hoarders.append(keep(half_a_body(server, body, *headers)))
        eventually(lambda: held(server) == len(hoarders) * size)
    assert_served(server, PREDICT.ljust(MIB // 4))
    status, problem = next(read_replies(hoarders[0]))
    assert (status, json.loads(problem)["code"]) == (503, "overloaded")
    hoarders[-1].sendall(body[-1:])
    assert next(read_replies(hoarders[-1]))[0] == 200


def test_work_that_has_begun_is_kept_and_only_large_newcomers_are_refused(capped, monkeypatch):
    server, _ = capped(2)
    go_on, run = threading.Event(), Model.run
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: 0.01)
    monkeypatch.setattr(Model, "run", lambda self, feeds: go_on.wait(PATIENCE_S) and run(self, feeds))
    with ThreadPoolExecutor() as pool:
        accepted = [pool.submit(assert_served, server, body) for body in (PADDED, PADDED, PREDICT)]
        eventually(lambda: server.metric("gruserve_queue_depth") == 3)
        refused = [server.post("/predict", body) for body in (PADDED, PREDICT.ljust(MIB // 4))]
        go_on.set()
    assert [reply.problem for reply in refused] == [(503, "overloaded")] * 2
    assert [future.result() for future in accepted] == [None] * 3


@pytest.mark.parametrize("door", ["direct", "app", "session socket", "stream"])
def test_unread_replies_give_way_and_a_numbered_step_is_answered_again(capped, monkeypatch, door):
    monkeypatch.setattr("gruserve.api.held.STALLED_S", 0)
    server, keep = capped(20)
    sessions, step = [server.session() for _ in range(5)], to_json({"inputs": LONG, "step": 0}).encode()
    for session in sessions:
        if door in ("direct", "app"):
            hoarder = keep(connect(server))
            hoarder.sendall(request_of(session + "/steps", step, *["connection: close"] * (door == "app")))
        elif door == "stream":
            hoarder = keep(open_socket(server, "/stream"))
            hoarder.sendall(frame_of(stream_message([(session, 0, LONG.tobytes())])))
        else:
            hoarder = keep(open_socket(server, session + "/stream?step=0"))
            hoarder.sendall(frame_of(LONG.tobytes()))
        assert hoarder.recv(1)
        assert 0 < held(server) <= 20 * MIB
    with server.socket(sessions[0] + "/stream?step=0") as socket:
        socket.send(LONG.tobytes())
        number, outputs = read_reply(socket.recv(), WIDTH)
    assert number == 0
    assert np.array_equal(outputs, wide(LONG)[0])


def test_no_request_is_begun_behind_an_unread_reply_and_one_reply_may_pass_the_cap(capped):
    server, keep = capped(2)
    session, connection = server.session(), keep(connect(server))
    connection.sendall(request_of(session + "/steps", to_json({"inputs": LONG}).encode()) * 3)
    eventually(lambda: held(server) > 2 * MIB)
    answers = read_replies(connection)
    for number in range(3):
        assert server.ok("GET", session)["step"] <= number + 1
        assert json.loads(next(answers)[1])["step"] == number


def test_pipelined_requests_give_way_but_each_applied_one_is_answered(capped):
    server, keep = capped(2)
    session, connection = server.session(), keep(connect(server))
    connection.sendall(request_of(session + "/steps", b'{"inputs":[[1,2,3]]}') * 600)
    assert 0 < len(list(read_replies(connection))) == server.ok("GET", session)["step"] < 600


@pytest.mark.parametrize("route", ["/predict", "/v1/models/gru:predict", "/v2/models/gru/infer"])
def test_large_predictions_wait_to_begin_so_that_their_outputs_do_not_pile_up(capped, monkeypatch, route):
    server, _ = capped(32)
    x, events, run, dumps = LONG[None, :100], [], Model.run, replies.dumps
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x}
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: 0.0)
    monkeypatch.setattr(Model, "run", lambda self, feeds: events.append(len(feeds["x"])) or run(self, feeds))
    monkeypatch.setattr(replies, "dumps", lambda value: events.append("write") or dumps(value))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(server.post, [route] * 4, [{"inputs": [tensor] if "v2" in route else x}] * 4))
    assert [answer.status for answer in answers] == [200] * 4
    turns = [(event, len(list(alike))) for event, alike in groupby(events)]
    assert turns == turns[:2] * 4


def test_what_has_stalled_goes_first_then_requests_before_replies_and_never_work(monkeypatch):
    clock, dropped, room = [0], [], HeldBytes(6 * MIB)
    monkeypatch.setattr("gruserve.api.held.monotonic", lambda: clock[0])
    unsent = {"unread reply": MIB, "reply being read": MIB}
    holds = {
        name: Hold(
            room, lambda name=name: dropped.append(name), (lambda name=name: unsent[name]) if name in unsent else None
        )
        for name in ("reply being read", "unread reply", "upload", "trickle", "work")
    }
    for hold in holds.values():
        hold.set(MIB)
    clock[0] = 10
    unsent["reply being read"] //= 2
    holds["upload"].set(MIB + MIB // 2)
    holds["trickle"].set(MIB + 100)
    holds["work"].set(0, working=MIB)
    Hold(room, None, lambda: 6 * MIB).set(6 * MIB)
    assert dropped == ["trickle", "unread reply", "upload", "reply being read"]
    assert room.total == 7 * MIB

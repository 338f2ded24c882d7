import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gruserve.engine.model import Model
from tests.support import zoo
from tests.support.servers import assert_close, read_reply, stream_message, stream_replies, to_json
from tests.support.zoo import frames, gru

X = frames(1, 12)[0]
cuts = st.sets(st.integers(1, len(X) - 1)).map(sorted)


def code_of(message):
    assert isinstance(message, str)
    return json.loads(message)["code"]


@settings(max_examples=20)
@given(cuts, st.sampled_from(["gru", "strided"]), st.randoms(use_true_random=False))
def test_however_a_sequence_is_cut_and_sent_it_gives_one_long_call(server, cuts, model, random):
    session, wanted = server.session(model), gru(X) if model == "gru" else X[2::2]
    got = []
    with server.socket(session + "/stream") as socket, server.socket("/stream") as shared:
        for number, chunk in enumerate(np.split(X, cuts)):
            way = random.choice(["http", "text", "binary", "shared"])
            if way == "http":
                got += server.step(session, chunk)["outputs"]["y"]
            elif way == "text":
                socket.send(to_json({"inputs": chunk}))
                got += json.loads(socket.recv())["outputs"]["y"]
            elif way == "binary":
                socket.send(chunk.tobytes())
                got += read_reply(socket.recv(), wanted.shape[1])[1].tolist()
            else:
                shared.send(stream_message([(session, number, chunk.tobytes())]))
                got += read_reply(stream_replies(shared.recv())[0], wanted.shape[1])[1].tolist()
    assert_close(got, wanted)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from(["gru", "strided"]), cuts, st.booleans()), min_size=2, max_size=8))
def test_sessions_in_one_batch_get_what_they_would_alone(server, plans):
    rows = frames(len(plans), len(X))
    sessions = [server.session(model) for model, _, _ in plans]
    queues = [[chunk.tobytes() for chunk in np.split(row, plan[1])] for row, plan in zip(rows, plans, strict=True)]
    for queue, (_, _, spoiled) in zip(queues, plans, strict=True):
        if spoiled:
            queue.insert(0, (X[:1] * np.nan).tobytes())
    got = [[] for _ in plans]
    with server.socket("/stream") as socket:
        while active := [index for index, queue in enumerate(queues) if queue]:
            socket.send(stream_message([(sessions[index], -1, queues[index].pop(0)) for index in active]))
            for index, reply in zip(active, stream_replies(socket.recv()), strict=True):
                if reply != "bad_input":
                    got[index] += read_reply(reply, 4 if plans[index][0] == "gru" else 3)[1].tolist()
    for row, (model, _, _), outputs in zip(rows, plans, got, strict=True):
        assert_close(outputs, gru(row) if model == "gru" else row[2::2])


@pytest.mark.parametrize("seconds", [0.0, 0.01, 1.0], ids=["on the loop", "in a thread", "sliced"])
def test_each_step_of_a_shared_message_succeeds_or_fails_by_itself(server, monkeypatch, seconds):
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: seconds)
    a, b, c, d = (server.session("picky", inputs={"gain": [gain, 1]}) for gain in (1, 2, 1e308, 3))
    steps = [(a, 0, 1), (b, 0, 99), (c, 0, 3), ("absent", 0, 1), (d, 5, 1), (a, 1, 2), (a, 1, 2), (d, -1, 4)]
    with server.socket("/stream") as socket:
        socket.send(stream_message([(session, number, struct.pack("<i", token)) for session, number, token in steps]))
        replies = stream_replies(socket.recv())
    assert replies[1:5] == ["bad_input", "non_finite_result", "unknown_session", "step_conflict"]
    assert replies[5] == replies[6]
    last = [np.frombuffer(replies[index], "<f8", offset=32) for index in (0, 5, 7)]
    assert_close(last, [zoo.TABLE[1], zoo.TABLE[1] + zoo.TABLE[2], zoo.TABLE[4] * [3, 1]])


def test_the_steps_of_a_message_share_one_run(server):
    message = stream_message([(server.session(), 0, X[0].tobytes()) for _ in range(10)])
    runs, rows = server.metric("gruserve_batch_size_count"), server.metric("gruserve_batch_size_sum")
    with server.socket("/stream") as socket:
        socket.send(message)
        socket.recv()
    assert (server.metric("gruserve_batch_size_count"), server.metric("gruserve_batch_size_sum")) == (
        runs + 1,
        rows + 10,
    )


@pytest.mark.parametrize("odd", [None, "nan", "retry", "gap", "twice", "absent", "model", "size", "expired"])
def test_a_message_of_many_steps_keeps_every_rule(server, monkeypatch, odd):
    monkeypatch.setattr(Model, "seconds", lambda self, rows, frames: 0.0)
    rows = frames(20, 3)
    sessions = [server.session("twin" if odd == "model" and index == 19 else "gru") for index in range(20)]

    def steps(number):
        return [(session, number, row[number].tobytes()) for session, row in zip(sessions, rows, strict=True)]

    last = sessions[-1]
    changed, wanted = {
        "nan": ((last, 1, (X[0] * np.nan).tobytes()), "bad_input"),
        "retry": (steps(0)[-1], gru(rows[-1])[:1]),
        "gap": (steps(2)[-1], "step_conflict"),
        "twice": (steps(1)[0], gru(rows[0])[1:2]),
        "absent": (("absent", 1, X[0].tobytes()), "unknown_session"),
        "model": (steps(1)[-1], gru(rows[-1], seed=1)[1:2]),
        "size": ((last, 1, rows[-1, 1:].tobytes()), gru(rows[-1])[1:]),
        "expired": (steps(1)[-1], "session_expired"),
    }.get(odd, (steps(1)[-1], gru(rows[-1])[1:2]))
    with server.socket("/stream") as socket:
        socket.send(stream_message(steps(0)))
        socket.recv()
        if odd == "expired":
            server.context.store._live["-/" + last.rpartition("/")[2]].used_at -= 3601
        for _ in ("once", "and again"):
            socket.send(stream_message([*steps(1)[:-1], changed]))
            *usual, unusual = stream_replies(socket.recv())
            assert [read_reply(reply)[0] for reply in usual] == [1] * 19
            assert_close([read_reply(reply)[1][0] for reply in usual], [gru(row)[1] for row in rows[:-1]])
            if isinstance(wanted, str):
                assert unusual == wanted
            else:
                assert_close(read_reply(unusual)[1], wanted)
    assert_close(server.step(sessions[0], rows[0, 2:], step=2)["outputs"]["y"], gru(rows[0])[2:])


def test_a_malformed_shared_message_gets_a_problem_and_the_socket_lives_on(server):
    good = stream_message([(server.session(), 0, X[0].tobytes())])
    with server.socket("/stream") as socket:
        for message in b"", good[:-1], good + b"!", b"\xff" * 40, "text", stream_message([("a", -2, b"")]):
            socket.send(message)
            assert code_of(socket.recv()) == "bad_input"
        socket.send(good)
        assert read_reply(stream_replies(socket.recv())[0])[0] == 0


def test_a_refused_message_is_answered_in_its_place_and_uses_up_no_number(server):
    messages = [X[0].tobytes(), b"", b"12345", (X[1] * np.inf).tobytes(), "{", X[1].tobytes()]
    with server.socket(server.session() + "/stream?step=0") as socket:
        for message in messages:
            socket.send(message)
        first, *refusals, last = [socket.recv() for _ in messages]
    assert [code_of(text) for text in refusals] == ["bad_input"] * 4
    assert all("'x'" in text for text in refusals[:3])
    assert [read_reply(first)[0], read_reply(last)[0]] == [0, 1]
    assert_close(read_reply(last)[1], gru(X)[1:2])


@pytest.mark.parametrize(("path", "code"), [("absent/stream", "unknown_session"), ("a/stream?step=-1", "bad_input")])
def test_a_socket_that_cannot_open_says_why_and_closes(server, path, code):
    with server.socket("/sessions/" + path) as socket:
        assert [code_of(message) for message in [socket.recv()]] == [code]
        with pytest.raises(Exception, match="1008"):
            socket.recv()


def test_a_binary_message_holds_each_input_in_turn(server):
    keep = np.arange(12) % 3 > 0
    with server.socket(server.session("alone") + "/stream") as socket:
        socket.send(X[:1].tobytes() + b"\2")
        assert code_of(socket.recv()) == "bad_input"
        got = []
        for part in slice(5), slice(5, None):
            socket.send(X[part].tobytes() + keep[part].tobytes())
            got += read_reply(socket.recv(), 3)[1].tolist()
    assert_close(got, zoo.alone(X, keep)[0])


@pytest.mark.parametrize(
    "body",
    [
        *({"inputs": x} for x in ([], [[]], [1, 2, 3], [[1, 2]], [[1, True, 3]], [[1, None, 3]], [[1e39, 2, 3]])),
        *({"inputs": X, "step": step} for step in (-1, 0.5, "0", True, 2**64, float("nan"))),
        {"inputs": {"x": X, "y": X}},
        {"inputs": X, "stpe": 0},
        b'{"inputs": [[1e999, 2, 3]]}',
        b'{"inputs": [[1, 2, 3]]',
        None,
    ],
    ids=lambda body: repr(body)[-30:],
)
def test_a_bad_step_leaves_the_session_as_it_was(server, body):
    session = server.session()
    assert server.post(session + "/steps", body).problem == (422, "bad_input")
    assert_close(server.step(session, X, step=0)["outputs"]["y"], gru(X))


@pytest.mark.parametrize(
    ("body", "problem", "word"),
    [
        ({"model": "ahead"}, (422, "not_streamable"), "'backward'"),
        ({"model": "windowed", "window": False}, (422, "not_streamable"), "'backward'"),
        ({"model": "tokens"}, (422, "bad_input"), "'gain'"),
        ({"model": "gru", "inputs": {"x": X}}, (422, "bad_input"), "each step"),
        ({"model": "gru", "state": {"h": [0] * 4}}, (422, "bad_input"), "version"),
        ({"model": "fixed", "window": 5}, (422, "bad_input"), "exactly 4"),
        ({"model": "ahead", "window": 1}, (422, "bad_input"), "at least 2"),
        ({"model": "gru", "window": 10**9}, (413, "too_large"), "window"),
        *(({"model": "gru", "window": window}, (422, "bad_input"), "window") for window in (-1, 1.5, True, "3")),
        *(({"model": "gru", "id": name}, (422, "bad_input"), "id") for name in ("", "a/b", "..", "a\n", "x" * 129, 7)),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_session_that_cannot_be_is_refused(server, body, problem, word):
    reply = server.post("/sessions", body)
    assert reply.problem == problem
    assert word in reply.body["detail"]


def test_a_large_step_is_as_exact_and_as_repeatable_as_a_small_one(server):
    x, session = frames(1, 9000)[0], server.session("strided")
    first = server.step(session, x, step=0)
    assert_close(first["outputs"]["y"], x[2::2])
    with server.socket(session + "/stream?step=0") as socket:
        socket.send(to_json({"inputs": x}))
        assert json.loads(socket.recv()) == first
        socket.send(x.tobytes())
        assert_close(read_reply(socket.recv(), 3)[1], x[::2])


def test_steps_take_raw_values_in_json_and_in_binary(server):
    scaled = np.array([[0.5, 1, -1], [1.5, 0, 2]])
    raw, session = scaled * zoo.SPREAD + zoo.CENTER, server.session("sensors")
    reply = server.step(session, [dict(zip("abc", raw[0], strict=True))])
    assert_close(reply["outputs"]["y"], gru(scaled)[:1] * 2 + 10)
    assert reply["labels"] == {"y": ["nesw"[gru(scaled)[0].argmax()]]}
    with server.socket(session + "/stream") as socket:
        socket.send(raw[1].astype("<f4").tobytes())
        assert_close(read_reply(socket.recv())[1], gru(scaled)[1:] * 2 + 10)


@settings(max_examples=15)
@given(cuts, st.integers(2, 6))
def test_a_window_answers_on_the_last_frames_even_if_the_model_looks_ahead(server, cuts, window):
    session = server.session("ahead", window=window)
    for number, (chunk, end) in enumerate(zip(np.split(X, cuts), [*cuts, len(X)], strict=True)):
        reply = server.step(session, chunk, step=number)
        assert server.step(session, chunk, step=number) == reply
        if end < 2:
            assert reply["outputs"] == {}
        else:
            assert_close(reply["outputs"]["y"], zoo.ahead(X[None, max(0, end - window) : end])[0][0])


def test_a_model_of_fixed_length_answers_once_its_window_is_full(server):
    session = server.session("fixed", window=4)
    empty = server.ok("GET", session + "/state")
    assert server.step(session, X[:3].T)["outputs"] == {}
    assert_close(server.step(session, X[3:6].T)["outputs"]["y"], zoo.fixed(X[None, 2:6].swapaxes(1, 2))[0][0])
    assert_close(server.ok("GET", session + "/state")["state"]["x"], X[2:6].T)
    server.ok("PUT", session + "/state", empty)
    assert server.step(session, X[:1].T)["outputs"] == {}


def test_the_default_window_of_a_model_applies(server):
    session = server.session("windowed")
    assert server.ok("GET", session)["window"] == 3
    assert_close(server.step(session, X)["outputs"]["y"], zoo.ahead(X[None, -3:])[0][0])

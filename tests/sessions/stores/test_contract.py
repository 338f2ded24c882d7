"""What a session guarantees, on every store."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, rule, run_state_machine_as_test

from tests.support import zoo as models
from tests.support.servers import assert_close, read_reply, serving
from tests.support.zoo import frames, gru

IDLE_S, REMEMBER_S, MAX_SESSIONS = 1000, 500, 40
X = frames(1, 40)[0]


@pytest.fixture(scope="module")
def shared_server(zoo, store):
    options = {"idle_timeout": IDLE_S, "remember_expired": REMEMBER_S, "max_sessions": MAX_SESSIONS}
    with serving(zoo, **options, **store) as server:
        yield server


@pytest.fixture
def server(shared_server):
    empty(shared_server)
    return shared_server


def empty(server):
    server.clock.now += IDLE_S + REMEMBER_S
    server.sweep()


def test_a_session_is_created_stepped_reset_and_deleted(server):
    reply = server.post("/sessions", {"model": "gru", "id": "a"})
    assert (reply.status, list(reply.body), reply.body["step"]) == (201, ["id", "model", "version", "step"], 0)
    assert server.post("/sessions", {"model": "gru", "id": "a"}).problem == (409, "session_exists")
    assert server.step("/sessions/a", X[:2])["step"] == 0
    assert_close(server.step("/sessions/a", {"x": X[2:5]})["outputs"]["y"], gru(X)[2:5])
    assert server.ok("POST", "/sessions/a/reset") == reply.body | {"step": 2} == server.ok("GET", "/sessions/a")
    assert_close(server.step("/sessions/a", X[:3], step=2.0)["outputs"]["y"], gru(X)[:3])
    assert server.call("DELETE", "/sessions/a").status == 204
    for method, path in [("GET", ""), ("DELETE", ""), ("POST", "/steps"), ("POST", "/reset"), ("POST", "/fork")]:
        assert server.call(method, "/sessions/a" + path).problem == (404, "unknown_session")


def test_a_numbered_step_applies_exactly_once(server):
    session = server.session()
    server.step(session, X[:1], step=0)
    first = server.step(session, X[1:3], step=1)
    assert server.step(session, {"x": X[1:3]}, step=1) == first
    for number, inputs in [(1, X[1:2]), (3, X[3:4]), (0, X[:1])]:
        reply = server.post(session + "/steps", {"inputs": inputs, "step": number})
        assert (*reply.problem, reply.body["expected"]) == (409, "step_conflict", 2)
    assert_close(server.step(session, X[3:5], step=2)["outputs"]["y"], gru(X)[3:5])


@pytest.mark.parametrize("sent", [16, 17, 31, 33])
def test_steps_in_flight_on_a_websocket_can_all_be_sent_again(server, sent):
    session = server.session()
    with server.socket(session + "/stream?step=0") as socket:
        for frame in X[:sent]:
            socket.send(frame.tobytes())
        first = [socket.recv() for _ in range(sent)]
    with server.socket(f"{session}/stream?step={sent - 16}") as socket:
        for frame in X[sent - 16 :]:
            socket.send(frame.tobytes())
        second = [socket.recv() for _ in X[sent - 16 :]]
    assert second[:16] == first[-16:]
    assert_close(np.concatenate([read_reply(message)[1] for message in first + second[16:]]), gru(X))


def test_racing_steps_apply_one_at_a_time_and_each_once(server):
    session = server.session()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda frame: server.step(session, [frame]), X))
        assert sorted(reply["step"] for reply in replies) == list(range(len(X)))
        order = np.argsort([reply["step"] for reply in replies])
        assert_close([replies[index]["outputs"]["y"][0] for index in order], gru(X[order]))
        copies = list(pool.map(lambda _: server.step(session, X[:1], step=len(X)), range(8)))
    assert copies == copies[:1] * 8
    assert server.ok("GET", session)["step"] == len(X) + 1


def test_a_result_that_is_not_finite_is_not_committed(server):
    session = server.session("tokens", inputs={"gain": [1e308, 1]})
    server.step(session, [0])
    assert server.post(session + "/steps", {"inputs": [3]}).problem == (422, "non_finite_result")
    assert server.step(session, [0], step=1)["outputs"]["last"] == [1e308, -2]


def test_an_idle_session_expires_and_is_later_forgotten(server):
    idle, busy = server.session(id="idle"), server.session()
    expired = server.metric("gruserve_expired_sessions_total")
    server.clock.now += IDLE_S - 1
    server.step(busy, X[:1])
    server.ok("GET", idle)
    server.clock.now += 2
    for _ in ("before the sweep", "after it"):
        assert server.post(idle + "/steps", {"inputs": X}).problem == (410, "session_expired")
        assert server.call("GET", idle).problem == (410, "session_expired")
        server.sweep()
    assert server.metric("gruserve_expired_sessions_total") == expired + 1
    assert server.metric("gruserve_live_sessions") == 1
    server.clock.now += REMEMBER_S
    assert server.call("GET", idle).problem == (404, "unknown_session")
    assert_close(server.step(busy, X[1:2])["outputs"]["y"], gru(X)[1:2])


def test_the_id_of_an_expired_session_starts_afresh(server):
    server.step(server.session(id="again"), X)
    server.clock.now += IDLE_S
    reply = server.step(server.session(id="again"), X, step=0)
    assert_close(reply["outputs"]["y"], gru(X))
    server.sweep()
    assert server.metric("gruserve_live_sessions") == 1


def test_at_the_limit_a_new_session_is_refused_and_none_is_evicted(server):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: server.post("/sessions", {"model": "gru"}), range(MAX_SESSIONS + 5)))
    sessions = [f"/sessions/{reply.body['id']}" for reply in replies if reply.status == 201]
    assert len(sessions) == MAX_SESSIONS
    for reply in server.post("/sessions", {"model": "gru"}), server.post(sessions[0] + "/fork"):
        assert (*reply.problem, reply.headers["retry-after"]) == (429, "too_many_sessions", "1")
    assert all(server.call("GET", session).status == 200 for session in sessions)
    server.ok("DELETE", sessions[0])
    server.session()
    server.clock.now += IDLE_S
    server.session()


def test_a_fork_keeps_the_inputs_given_at_creation_and_so_does_a_reset(server):
    session = server.session("tokens", inputs={"gain": [2, 3]})
    server.step(session, [1, 2])
    fork = server.post(session + "/fork", {"id": "twin"})
    assert (fork.status, fork.body["step"]) == (201, 1)
    server.ok("POST", session + "/reset")
    assert_close(server.step(session, [4])["outputs"]["last"], models.TABLE[4] * [2, 3])
    assert_close(server.step("/sessions/twin", [4])["outputs"]["last"], models.TABLE[[1, 2, 4]].sum(0) * [2, 3])


def test_state_goes_only_to_its_own_version(server):
    session = server.session()
    server.step(session, X[:4])
    saved = server.ok("GET", session + "/state")
    other = server.session("sensors")
    assert server.call("PUT", other + "/state", saved).problem == (409, "version_mismatch")
    assert server.post("/sessions", {"model": "sensors", **saved}).problem == (409, "version_mismatch")
    for state in {"h": [1, 2]}, {"h": [float("nan")] * 4}, {}, None:
        assert server.call("PUT", session + "/state", saved | {"state": state}).problem == (422, "bad_input")
    assert_close(server.step(server.session(**saved), X[4:])["outputs"]["y"], gru(X)[4:])


class PlainSession:
    def __init__(self, path, window, seen=(), step=0):
        self.path, self.window, self.seen, self.step, self.last = path, window, list(seen), step, None

    def take(self, x):
        self.seen += list(x)
        self.step += 1
        return gru(self.seen[-self.window :]) if self.window else gru(self.seen)[-len(x) :]


def test_any_history_of_operations_agrees_with_a_plain_model(server):
    chunks = st.builds(lambda length, seed: frames(1, length, seed)[0], st.integers(1, 4), st.integers(0, 9))

    class Machine(RuleBasedStateMachine):
        sessions, states = Bundle("sessions"), Bundle("states")

        @initialize(target=sessions, window=st.sampled_from([0, 3]))
        def create(self, window):
            empty(server)
            self.window = window
            return PlainSession(server.session(window=window or None), window)

        @rule(plain=sessions, x=chunks, numbered=st.booleans(), over_socket=st.booleans())
        def step(self, plain, x, numbered, over_socket):
            body = {"inputs": x.tolist()} | ({"step": plain.step} if numbered else {})
            if over_socket:
                with server.socket(plain.path + "/stream") as socket:
                    socket.send(json.dumps(body))
                    reply = json.loads(socket.recv())
            else:
                reply = server.ok("POST", plain.path + "/steps", body)
            assert reply["step"] == plain.step
            assert_close(reply["outputs"]["y"], plain.take(x))
            plain.last = x, reply

        @rule(plain=sessions)
        def retry(self, plain):
            if plain.last:
                x, reply = plain.last
                assert server.step(plain.path, x, step=plain.step - 1) == reply
                assert server.post(plain.path + "/steps", {"inputs": x + 1, "step": plain.step - 1}).status == 409

        @rule(plain=sessions, x=chunks)
        def be_refused(self, plain, x):
            assert server.post(plain.path + "/steps", {"inputs": x, "step": plain.step + 1}).status == 409
            assert server.post(plain.path + "/steps", {"inputs": x * np.nan}).status == 422

        @rule(plain=sessions)
        def reset(self, plain):
            assert server.ok("POST", plain.path + "/reset")["step"] == plain.step
            plain.seen = []

        @rule(target=sessions, plain=sessions)
        def fork(self, plain):
            fork = server.ok("POST", plain.path + "/fork")
            return PlainSession(f"/sessions/{fork['id']}", plain.window, plain.seen, plain.step)

        @rule(target=states, plain=sessions)
        def download(self, plain):
            return server.ok("GET", plain.path + "/state"), list(plain.seen)

        @rule(plain=sessions, saved=states)
        def restore(self, plain, saved):
            assert server.ok("PUT", plain.path + "/state", saved[0]) == saved[0]
            plain.seen = list(saved[1])

        @rule(target=sessions, saved=states)
        def create_from(self, saved):
            return PlainSession(server.session(window=self.window or None, **saved[0]), self.window, saved[1])

        @rule(target=sessions, plain=consumes(sessions))
        def delete_and_use_the_id_again(self, plain):
            server.ok("DELETE", plain.path)
            assert server.call("GET", plain.path).status == 404
            path = server.session(id=plain.path.rpartition("/")[2], window=self.window or None)
            return PlainSession(path, self.window)

    run_state_machine_as_test(Machine, settings=settings(max_examples=15, stateful_step_count=25))

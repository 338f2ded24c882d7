"""Sessions across restarts, crashes, replicas and replaced models."""

import json
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from gruserve.errors import Refusal
from gruserve.sessions.stores.memory import MemoryStore
from tests.support.bundles import version, write_bundle
from tests.support.servers import Redis, assert_close, eventually, read_reply, serving, serving_apart, to_json
from tests.support.zoo import frames, gru

X = frames(1, 40)[0]
SAMPLES = Path(__file__).parent / "stored"


def replace_model(server, folder, seed):
    shutil.rmtree(folder)
    write_bundle(folder, seed)
    eventually(
        lambda: (
            server.context.catalog.refresh() or server.call("GET", "/models/gru").body.get("version") == version(seed)
        )
    )


def test_sigterm_finishes_what_was_accepted_invites_a_reconnect_and_saves(zoo, tmp_path):
    x = frames(1, 3000)[0]
    options = {"log": tmp_path / "log", "env": {"GRUSERVE_API_KEYS": "sesame", "GRUSERVE_LOG_LEVEL": "debug"}}
    with serving_apart(zoo / "gru", "--state-dir", tmp_path / "state", **options) as server:
        server.headers = {"Authorization": "Bearer sesame"}
        session, replies = server.session(), []
        with server.socket(session + "/stream?step=0") as socket:
            for frame in x[:-1]:
                socket.send(frame.tobytes())
            replies.append(socket.recv())
            server.process.send_signal(signal.SIGTERM)
            with pytest.raises(ConnectionClosed) as closed:
                while True:
                    replies.append(socket.recv())
        assert (closed.value.rcvd.code, server.process.wait()) == (1012, 0)
    log = (tmp_path / "log").read_text()
    assert "sesame" not in log
    assert {json.loads(line)["level"] for line in log.splitlines()} <= {"debug", "info"}
    with serving(zoo / "gru", state_dir=tmp_path / "state", api_keys="sesame", idle_timeout=1e9) as again:
        again.headers = server.headers
        rest = again.step(session, x[len(replies) :])
    assert rest["step"] == len(replies)
    assert_close(np.concatenate([*(read_reply(reply)[1] for reply in replies), rest["outputs"]["y"]]), gru(x))


def test_after_a_crash_a_session_never_goes_on_silently(zoo, tmp_path):
    with serving_apart(zoo / "gru", "--state-dir", tmp_path / "state", log=tmp_path / "log") as server:
        session, deleted = server.session(), server.session()
        server.ok("DELETE", deleted)
        for frame in X[:10]:
            server.step(session, [frame])
        server.process.kill()
    for is_last in False, True:
        with serving(zoo / "gru", state_dir=tmp_path / "state", idle_timeout=1e9) as server:
            assert server.call("GET", deleted).status == 404
            fork = "/sessions/" + server.ok("POST", session + "/fork")["id"]
            refusals = [server.post(path + "/steps", {"inputs": X[10:]}) for path in (session, fork)]
            for reply in [*refusals, server.call("GET", session + "/state")]:
                assert reply.problem == (409, "step_conflict")
            if is_last:
                number = reply.body["expected"]
                server.step(session, X[number:20], step=number)
                assert_close(server.step(session, X[20:])["outputs"]["y"], gru(X)[20:])


def test_a_state_folder_serves_one_server_at_a_time(zoo, tmp_path):
    with serving(zoo / "gru", state_dir=tmp_path), pytest.raises(Refusal, match="another server"):
        serving(zoo / "gru", state_dir=tmp_path).__enter__()


def test_old_sessions_finish_on_their_own_version_which_then_unloads(tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.catalog.catalog.LINGER_S", 0)
    folder = write_bundle(tmp_path / "models" / "gru")
    options = {"state_dir": tmp_path / "state", "bundle_dir": tmp_path / "bundles"}
    with serving(folder.parent, **options) as server:
        old = server.session()
        server.step(old, X[:2])
        replace_model(server, folder, 1)
        server.sweep()
        assert server.ok("GET", "/models/gru")["old_versions"] == [version(0)]
        assert_close(server.step(old, X[2:4])["outputs"]["y"], gru(X)[2:4])
        assert_close(server.step(server.session(), X)["outputs"]["y"], gru(X, 1))
    with serving(folder.parent, **options) as server:
        assert_close(server.step(old, X[4:])["outputs"]["y"], gru(X)[4:])
        server.ok("DELETE", old)
        eventually(lambda: server.sweep() or server.ok("GET", "/models/gru")["old_versions"] == [])


def test_any_replica_serves_any_step_even_of_a_version_that_it_never_saw(tmp_path, redis_server):
    folder = write_bundle(tmp_path / "models" / "gru")
    options = {"store": redis_server.url, "bundle_dir": tmp_path / "bundles"}
    with serving(folder.parent, **options) as first:
        session = first.session()
        replace_model(first, folder, 1)
        with serving(folder.parent, **options) as second, ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda i: (first, second)[i % 2].step(session, X[i : i + 1]), range(len(X))))
            order = np.argsort([reply["step"] for reply in replies])
            assert [replies[index]["step"] for index in order] == list(range(len(X)))
            assert_close([replies[index]["outputs"]["y"][0] for index in order], gru(X[order]))
            for replica in first, second:
                assert replica.step(session, X[order[-1:]], step=len(X) - 1) == replies[order[-1]]


def test_while_the_store_is_down_steps_wait_and_predictions_go_on(zoo, tmp_path):
    redis_server = Redis(tmp_path)
    try:
        with serving(zoo / "gru", store=redis_server.url) as server:
            session = server.session()
            with server.socket(session + "/stream") as socket:
                server.step(session, X[:1])
                redis_server.stop()
                for reply in server.post(session + "/steps", {"inputs": X[1:2]}), server.post("/sessions"):
                    assert (*reply.problem, reply.headers["retry-after"]) == (503, "store_unavailable", "1")
                assert_close(server.predict("gru", [X])["outputs"]["y"], [gru(X)])
                assert server.metric("gruserve_store_errors_total") >= 2
                socket.send(X[1].tobytes())
                assert json.loads(socket.recv())["code"] == "store_unavailable"
                redis_server.start()
                socket.send(X[1].tobytes())
                assert_close(read_reply(socket.recv())[1], gru(X)[1:2])
    finally:
        redis_server.stop()


@pytest.mark.parametrize("text", [False, True])
def test_a_numbered_socket_closes_when_a_step_fails_so_that_none_takes_its_number(zoo, tmp_path, text):
    x = X[[0, 0, 1, 2]]
    messages = [to_json({"inputs": [frame], "step": None}) if text else frame.tobytes() for frame in x]
    redis_server = Redis(tmp_path)
    try:
        with serving(zoo / "gru", store=redis_server.url) as server:
            session = server.session()
            with server.socket(session + "/stream?step=0") as socket:
                server.ok("GET", session)
                redis_server.process.send_signal(signal.SIGSTOP)
                for message in messages:
                    socket.send(message)
                assert json.loads(socket.recv())["code"] == "store_unavailable"
                redis_server.process.send_signal(signal.SIGCONT)
                with pytest.raises(ConnectionClosed, match="1013"):
                    socket.recv()
            eventually(lambda: server.call("GET", session).status == 200)
            with server.socket(session + "/stream?step=0") as socket:
                for message in messages:
                    socket.send(message)
                    socket.recv()
            assert server.ok("GET", session)["step"] == 4
            assert_close(server.ok("GET", session + "/state")["state"]["h"], gru(x)[-1])
    finally:
        redis_server.process.send_signal(signal.SIGCONT)
        redis_server.stop()


def test_workers_share_their_sessions(zoo, tmp_path, redis_server):
    with serving_apart(zoo / "gru", "--workers", 2, "--store", redis_server.url, log=tmp_path / "log") as server:
        session = server.session()
        assert_close([server.step(session, [frame])["outputs"]["y"][0] for frame in X], gru(X))
    assert server.process.returncode == 0


def assert_sample_goes_on(server):
    """The samples hold the session "sample" after steps 0 and 1, of X[:2] and X[2:3], sent over a WebSocket.

    Their retries freeze the digest of a step's inputs, which is part of the stored format.
    """
    assert_close(server.step("/sessions/sample", X[:2], step=0)["outputs"]["y"], gru(X)[:2])
    assert_close(server.step("/sessions/sample", X[2:3], step=1)["outputs"]["y"], gru(X)[2:3])
    assert_close(server.step("/sessions/sample", X[3:])["outputs"]["y"], gru(X)[3:])


def test_a_state_folder_of_format_1_is_read(zoo, tmp_path):
    shutil.copy(SAMPLES / "sessions-1.sqlite", tmp_path / "sessions.sqlite")
    with serving(zoo / "gru", state_dir=tmp_path) as server:
        assert_sample_goes_on(server)


def test_a_redis_record_of_format_1_is_read_and_a_later_one_is_left_alone(zoo, redis_server):
    record = (SAMPLES / "session-1.bin").read_bytes()
    redis_server.client.set("gruserve:session:-/sample", record)
    redis_server.client.set("gruserve:session:-/later", b"\2" + record[1:])
    with serving(zoo / "gru", store=redis_server.url) as server:
        assert_sample_goes_on(server)
        assert "format version 2" in server.post("/sessions/later/steps", {"inputs": X}).body["detail"]
        assert server.post("/sessions", {"id": "later"}).problem == (409, "session_exists")


@pytest.mark.parametrize(
    ("damage", "said"), [("PRAGMA user_version = 2", "format version 2"), (None, "not a database")]
)
def test_a_state_folder_that_cannot_be_read_is_refused_and_kept(zoo, tmp_path, damage, said):
    file = Path(shutil.copy(SAMPLES / "sessions-1.sqlite", tmp_path / "sessions.sqlite"))
    if damage:
        with closing(sqlite3.connect(file)) as database:
            database.execute(damage)
    else:
        file.write_bytes(b"something else" * 100)
    before = file.read_bytes()
    with pytest.raises(Refusal, match=said):
        serving(zoo / "gru", state_dir=tmp_path).__enter__()
    assert file.read_bytes() == before


def test_a_backlog_of_steps_and_expiries_is_saved_whole(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr("gruserve.sessions.stores.folder.ROWS_PER_WRITE", 2)
    monkeypatch.setattr("gruserve.sessions.stores.folder.FolderStore.sweep", MemoryStore.sweep)
    with serving(zoo / "gru", state_dir=tmp_path, idle_timeout=100, remember_expired=0) as server:
        server.session()
        server.clock.now += 90
        sessions = [server.session() for _ in range(9)]
        for session in reversed(sessions):
            server.step(session, X[:2])
        server.clock.now += 20
        server.sweep()
    with serving(zoo / "gru", state_dir=tmp_path) as server:
        assert server.context.store.live == 9
        for session in sessions:
            assert_close(server.step(session, X[2:3])["outputs"]["y"], gru(X)[2:3])

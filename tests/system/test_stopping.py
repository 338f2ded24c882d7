"""How `gruserve serve` ends. Faults are put into its processes by a sitecustomize module."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.servers import PATIENCE_S, assert_close, eventually, serving, serving_apart, stream_message
from tests.support.zoo import frames, gru

X = frames(1, 4)[0]
FATAL_ON_SIGNAL = """
import signal
from gruserve import fatal
signal.signal(signal.SIGUSR1, lambda *_: fatal.stop_server("the device is gone"))
"""
ENDLESS_RUNS = """
import threading
from gruserve.engine.model import Model
run = Model.run
Model.seconds = lambda self, rows, frames: frames / 1000
Model.run = lambda self, feeds: threading.Event().wait() if (feeds["x"] == 7).all() else run(self, feeds)
"""
WORKERS_DIE = """
import os, sys
if "--multiprocessing-fork" in sys.orig_argv:
    import gruserve.api.app
    gruserve.api.app.load_catalog = lambda settings: %s
"""


def with_fault(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


def saving(zoo, folder, fault=""):
    options = "--state-dir", folder / "state", "--shutdown-timeout", 1
    return serving_apart(zoo / "gru", *options, log=folder / "log", env=with_fault(folder, fault))


def assert_goes_on(zoo, folder, session):
    with serving(zoo / "gru", state_dir=folder / "state", idle_timeout=1e9) as again:
        assert_close(again.step(session, X[2:])["outputs"]["y"], gru(X)[2:])


@pytest.mark.parametrize(
    ("number", "code", "said"), [(signal.SIGUSR1, 1, "the device is gone"), (signal.SIGINT, 130, "")]
)
def test_a_fatal_fault_or_an_interrupt_saves_and_shows_in_the_exit_code(zoo, tmp_path, number, code, said):
    with saving(zoo, tmp_path, FATAL_ON_SIGNAL) as server:
        session = server.session()
        server.step(session, X[:2])
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE_S) == code
    assert said in (tmp_path / "log").read_text()
    assert_goes_on(zoo, tmp_path, session)


def test_a_run_that_never_ends_does_not_hold_up_the_stop(zoo, tmp_path):
    with saving(zoo, tmp_path, ENDLESS_RUNS) as server, server.socket("/stream") as socket:
        session = server.session()
        server.step(session, X[:2])
        socket.send(stream_message([(session, -1, np.full((40, 3), 7, "f4").tobytes())] * 3))
        eventually(lambda: server.metric("gruserve_queue_depth"))
        server.process.terminate()
        with pytest.raises(ConnectionClosed, match="received 1012"):
            socket.recv()
        assert server.process.wait(PATIENCE_S) == 0
    assert_goes_on(zoo, tmp_path, session)


def limit_files(server, size):
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.mark.parametrize("room_returns", [False, True])
def test_on_a_full_disk_steps_are_refused_and_the_exit_fails_unless_room_returns(zoo, tmp_path, room_returns):
    with saving(zoo, tmp_path) as server:
        session, other = server.session(), server.session()
        limit_files(server, 8192)
        server.step(session, X[:2])
        eventually(lambda: server.metric("gruserve_store_errors_total"))
        assert server.post(other + "/steps", {"inputs": X}).problem == (503, "store_unavailable")
        assert server.ok("GET", other)["step"] == 0
        assert_close(server.ok("GET", session + "/state")["state"]["h"], gru(X)[1])
        if room_returns:
            limit_files(server, resource.RLIM_INFINITY)
            eventually(lambda: server.post(other + "/steps", {"inputs": X}).status == 200)
    assert server.process.returncode == (0 if room_returns else 1)
    if room_returns:
        assert_goes_on(zoo, tmp_path, session)
    else:
        assert "sessions may not have been saved" in (tmp_path / "log").read_text()
        with serving(zoo / "gru", state_dir=tmp_path / "state", idle_timeout=1e9) as again:
            assert again.post(session + "/steps", {"inputs": X[2:]}).problem == (409, "step_conflict")


@pytest.mark.parametrize("end", ["1 / 0", "os.kill(os.getpid(), 9)"], ids=["raising", "killed"])
def test_workers_that_all_fail_to_start_fail_the_exit(zoo, tmp_path, redis_server, end):
    options = "--workers", "2", "--store", redis_server.url, "--port", "0", "--bundle-dir", tmp_path / "bundles"
    ended = subprocess.run(
        [sys.executable, "-m", "gruserve", "serve", zoo / "gru", "--device", "cpu", *options],
        env=os.environ | with_fault(tmp_path, WORKERS_DIE % end),
        capture_output=True,
        timeout=PATIENCE_S,
    )
    assert ended.returncode == 1
    assert b"its workers fail to start" in ended.stderr

"""What the service promises on every store: to the client, to sequences, and of the state that it keeps."""

import json
import shutil

import numpy as np
import pytest

import gruserve
from gruserve.api.compat.oip_sequences import session_id_of
from gruserve.bundle import Signature, Tensor
from gruserve.client import Client
from gruserve.engine import model as engine
from gruserve.engine.runner import Runner
from gruserve.sessions import group, record
from tests.support.bundles import write_bundle
from tests.support.servers import assert_close, read_reply, serving, stream_message, stream_replies
from tests.support.zoo import SEQUENCE, frames, gru, write

X = frames(1, 40)[0]
TURN = np.exp(0.7j)


@pytest.fixture(scope="module")
def stored(zoo, store):
    with serving(zoo / "gru", **store) as server:
        yield server


def client_of(server):
    return Client(f"http://127.0.0.1:{server.port}", retry_for_s=0)


def infer(server, x, **parameters):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1.0, *x.shape], "data": x.ravel()}
    return server.post("/v2/models/gru/infer", {"inputs": [tensor], "parameters": parameters})


@pytest.mark.parametrize("websocket", [False, True])
def test_the_client_steps_forks_resets_and_restores(stored, websocket):
    with client_of(stored) as client, client.session(websocket=websocket) as session:
        session.step(X[:3])
        saved = session.state()
        with session.fork() as fork:
            assert_close(fork.step(X[3:]).output, gru(X)[3:])
        session.reset()
        assert_close(session.step(X).output, gru(X))
        session.restore(saved)
        assert_close(client.resume(session.id).step(X[3:]).output, gru(X)[3:])


def test_a_numbered_end_of_a_sequence_can_be_retried(stored):
    live = stored.context.store.live
    assert infer(stored, X[:2], sequence_id=5, sequence_start=True, step=0).status == 200
    end = {"sequence_id": 5, "sequence_end": True}
    first, again = (infer(stored, X[2:], **end, step=1) for _ in range(2))
    assert (again.status, again.body) == (200, first.body)
    assert_close(again.body["outputs"][0]["data"], gru(X)[2:].ravel())
    assert infer(stored, X[3:], **end, step=1).status == 409
    for other in end, end | {"step": 2}, {"sequence_id": 5, "step": 1}:
        assert infer(stored, X[2:], **other).status == 404
    assert stored.call("GET", "/sessions/" + session_id_of("gru", 5)).status == 404
    stored.sweep()
    assert stored.context.store.live == live
    restarted = infer(stored, X, sequence_id=5, sequence_start=True)
    assert_close(restarted.body["outputs"][0]["data"], gru(X).ravel())


def test_tf_serving_answers_and_quotes_any_name(stored):
    assert_close(stored.ok("POST", "/v1/models/gru:predict", {"instances": [X]})["predictions"], [gru(X)])
    assert stored.post("/v1/models/gru:predict", {"inputs": {"\ud800": 1}}).status == 400


def test_when_redis_goes_back_a_step_without_a_number_is_refused_and_the_client_catches_up(zoo, redis_server):
    with serving(zoo / "gru", store=redis_server.url) as server, client_of(server) as client:
        session = client.session()
        session.step(X[:2])
        key, path = f"gruserve:session:-/{session.id}", f"/sessions/{session.id}"
        older = redis_server.client.get(key)
        session.step(X[2:4])
        redis_server.client.set(key, older)
        for reply in server.post(path + "/steps", {"inputs": X[4:]}), server.call("GET", path + "/state"):
            assert (*reply.problem, reply.body["expected"]) == (409, "step_conflict", 1)
        assert_close(session.state().tensors["h"], gru(X)[3])
        assert_close(server.step(path, X[4:])["outputs"]["y"], gru(X)[4:])


@pytest.mark.parametrize("field", ["state", "revision"])
def test_a_record_that_does_not_fit_is_refused_and_harms_no_other(zoo, redis_server, field):
    with serving(zoo / "gru", store=redis_server.url) as server, server.socket("/stream") as socket:
        ids = [server.session().rpartition("/")[2] for _ in range(2)]
        server.step(f"/sessions/{ids[1]}", X[:1])
        key = f"gruserve:session:-/{ids[0]}"
        session = record.decode(redis_server.client.get(key))
        setattr(session, field, getattr(session, field) + bytes(4))
        redis_server.client.set(key, record.encode(session))
        socket.send(stream_message([(id, -1, X[1].tobytes()) for id in ids]))
        code, reply = stream_replies(socket.recv(60))
        assert code == "version_mismatch"
        assert_close(read_reply(reply)[1], gru(X)[1:2])


@pytest.mark.parametrize(("lengths", "answered"), [([1] * 32, 10), ([4, 1, 4, 2, 1], 3)])
def test_the_limit_on_a_reply_holds_for_a_whole_message_of_steps(zoo, lengths, answered):
    with serving(zoo / "gru", max_output_values=40) as server, server.socket("/stream") as socket:
        steps = [(server.session(), 0, X[:length].tobytes()) for length in lengths]
        for _ in "applied", "retried":
            socket.send(stream_message(steps))
            replies = stream_replies(socket.recv())
            assert [read_reply(reply)[0] for reply in replies[:answered]] == [0] * answered
            assert replies[answered:] == ["too_large"] * (len(steps) - answered)
        assert server.ok("GET", steps[-1][0])["step"] == 0


def test_a_step_that_another_replica_made_run_again_counts_once_towards_the_limit(zoo, redis_server, monkeypatch):
    with serving(zoo / "gru", store=redis_server.url, max_output_values=40) as server:
        session, commit, commits = server.session(), server.context.store.commit, []

        async def lose_once(keys, sessions):
            commits.append(keys)
            return dict.fromkeys(keys) if len(commits) == 1 else await commit(keys, sessions)

        monkeypatch.setattr(server.context.store, "commit", lose_once)
        assert_close(server.step(session, X[:10])["outputs"]["y"], gru(X)[:10])
        assert len(commits) == 2


def test_a_step_of_a_sequence_reads_its_session_once(zoo, monkeypatch):
    with serving(zoo / "gru") as server:
        infer(server, X[:2], sequence_id=6, sequence_start=True)
        load, loads = server.context.store.load, []
        monkeypatch.setattr(server.context.store, "load", lambda keys: loads.append(keys) or load(keys))
        assert_close(infer(server, X[2:], sequence_id=6).body["outputs"][0]["data"], gru(X)[2:].ravel())
        assert len(loads) == 1


def write_two_sums(folder, order):
    """A running sum and a running maximum of the same size, as state in either order."""
    state = tuple(Tensor(name, "float32", ("batch", 3)) for name in order)
    signature = Signature((SEQUENCE,), (Tensor("y", "float32", ("batch", 3)),), state)
    graph = """(float[B, T, 3] x, float[B, 3] sum, float[B, 3] most)
        => (float[B, 3] y, float[B, 3] sum_next, float[B, 3] most_next) { AXES
        new = ReduceSum<keepdims = 0>(x, at1) sum_next = Add(sum, new)
        top = ReduceMax<keepdims = 0, axes = [1]>(x) most_next = Max(most, top) y = Sub(sum_next, most_next) }"""
    write(folder, signature, graph, lambda x: [x.sum(1) - x.max(1).clip(0)], frames())
    return folder


@pytest.mark.parametrize("kind", ["folder", "redis"])
def test_state_is_never_read_in_another_order_than_it_was_stored_in(tmp_path, redis_server, kind):
    first = write_two_sums(tmp_path / "first" / "sums", ["sum", "most"])
    turned = write_two_sums(tmp_path / "turned" / "sums", ["most", "sum"])
    store = {"store": redis_server.url} if kind == "redis" else {"state_dir": tmp_path / "state"}
    with serving(first, **store) as server:
        session = server.session("sums")
        server.step(session, X[:9])
        state = server.ok("GET", session + "/state")
    with serving(turned, **store) as server:
        fork = "/sessions/" + server.ok("POST", session + "/fork")["id"]
        for path in session, fork:
            assert server.post(path + "/steps", {"inputs": X[9:]}).problem == (409, "version_mismatch")
            assert server.call("GET", path + "/state").problem == (409, "version_mismatch")
        moved = server.session("sums", **state)
        assert_close(server.step(moved, X[9:])["outputs"]["y"], X.sum(0) - X.max(0))
    with serving(first, **store) as server:
        assert_close(server.step(session, X[9:])["outputs"]["y"], X.sum(0) - X.max(0))


def test_large_replies_are_kept_up_to_the_stated_size(server, monkeypatch):
    # With its digest, mark and length, the reply to one frame takes 29 bytes.
    monkeypatch.setattr(group, "MAX_REPLAY_BYTES", 14 * 29)
    session = server.session()
    with server.socket(session + "/stream") as socket:
        for step, frame in enumerate(X):
            socket.send(frame.tobytes())
            socket.recv()
            old = max(0, step - 13)
            socket.send(json.dumps({"inputs": [X[old].tolist()], "step": old}))
            assert_close(json.loads(socket.recv())["outputs"]["y"], gru(X)[old : old + 1])


def spin(x, h):
    """For rows [batch, time, 3]."""
    return np.stack([h := h * TURN + frame for frame in x.swapaxes(0, 1)], axis=1).astype("complex64")


@pytest.fixture
def spinning(tmp_path, monkeypatch):
    """A bundle with complex state. NumPy runs it in the place of TensorFlow, which serving can't tell."""
    signature = Signature(
        (Tensor("x", "float32", ("batch", "time", 3)),),
        (Tensor("y", "complex64", ("batch", "time", 3)),),
        (Tensor("h", "complex64", ("batch", 3)),),
    )
    folder = write_bundle(tmp_path / "spinning", signature=signature)
    np.savez(folder / "probes.npz", in0=frames(), out0=spin(frames(), 0))

    def run(feeds):
        y = spin(feeds["x"], feeds["h"])
        return [y, y[:, -1]]

    monkeypatch.setattr(engine, "open_runner", lambda bundle, device, cpus: Runner(run, device, {}))
    return folder


def test_complex_state_is_reset_saved_restored_and_carried(spinning):
    wanted = spin(X[None], 0)[0]
    with serving(spinning) as server, client_of(server) as client, client.session() as session:
        session.step(X[:3])
        saved = session.state()
        assert saved.tensors["h"].dtype == np.complex64
        assert_close(saved.tensors["h"], wanted[2])
        session.reset()
        assert_close(session.step(X).output, wanted)
        session.restore(saved)
        assert_close(session.step(X[3:]).output, wanted[3:])
        assert_close(gruserve.load(spinning, device="cpu").stream(state=saved).step(X[3:]).output, wanted[3:])
        carried = client.predict(X[None, :3], return_state=True).state
        assert_close(client.predict(X[None, 3:], state=carried).output, wanted[None, 3:])


def test_a_restart_on_a_broken_file_serves_the_last_good_version(tmp_path):
    folder, bundle_dir = write_bundle(tmp_path / "models" / "gru"), tmp_path / "bundles"
    with serving(folder.parent, bundle_dir=bundle_dir):
        pass
    (folder / "model.onnx").write_bytes(b"half")
    with serving(folder.parent, bundle_dir=bundle_dir) as server:
        assert "damaged" in server.ok("GET", "/models/gru")["error"]
        assert_close(server.predict("gru", [X])["outputs"]["y"], [gru(X)])
    elsewhere = shutil.copytree(folder.parent, tmp_path / "others")
    with pytest.raises(gruserve.Refusal, match="damaged"):
        serving(elsewhere, bundle_dir=bundle_dir).__enter__()
    with pytest.raises(gruserve.Refusal, match="damaged"):
        gruserve.load(folder.parent, bundle_dir=bundle_dir)

import asyncio
import inspect
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from gruserve import client as api
from tests.client.proxy import proxied
from tests.support import zoo as models
from tests.support.servers import assert_close, eventually, serving

X = models.frames(1, 30)[0]
WANTED = models.gru(X)
both_transports = pytest.mark.parametrize("websocket", [False, True], ids=["http", "websocket"])


class Awaited:
    """The asyncio client behind the blocking one's interface, so that one suite tests both."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def __getattr__(self, name):
        found = getattr(self._inner, name)

        def call(*arguments, **options):
            result = self._runner.run(found(*arguments, **options))
            return Awaited(result, self._runner) if isinstance(result, api.AsyncSession) else result

        return call if inspect.iscoroutinefunction(found) else found


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(url, **options):
            blocking = request.param == "blocking"
            client = api.Client(url, **options) if blocking else Awaited(api.AsyncClient(url, **options), runner)
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def proxy(server):
    with proxied(server.port) as proxy:
        yield proxy


@pytest.fixture
def client(connect, proxy):
    return connect(proxy.url)


def test_predictions_come_as_arrays_of_the_models_dtypes(client):
    first = client.predict(X[None, :10].astype(">f8"), model="gru", return_state=True)
    second = client.predict(X[None, 10:], model="gru", state=first.state)
    assert first.output.dtype == first.state.tensors["h"].dtype == np.float32
    assert_close(np.concatenate([first["y"], second["y"]], axis=1)[0], WANTED)
    ragged = client.predict([X[:2], X[:5]], model="gru").output
    assert_close(ragged[0], WANTED[:2])
    assert_close(ragged[1], WANTED[:5])
    assert client.model("gru") in client.models()


@both_transports
def test_static_inputs_text_labels_and_empty_outputs_get_through(client, websocket):
    words = client.session("words", inputs={"gain": np.ones(2)}, websocket=websocket)
    assert_close(words.step("Good film!")["last"], models.TABLE[[1, 3]].sum(0))
    sensors = client.session("sensors", websocket=websocket)
    frames = [dict(zip("abc", frame, strict=True)) for frame in X * models.SPREAD + models.CENTER]
    assert sensors.step(frames).label == ["nesw"[index] for index in WANTED.argmax(1)]
    assert client.session("strided", websocket=websocket).step(X[:1]).output.shape == (0, 3)


@both_transports
def test_lost_replies_double_and_lose_nothing(client, proxy, websocket):
    session, chance = client.session("gru", websocket=websocket), random.Random(1)
    proxy.loses = lambda reply: chance.random() < 0.2
    results = [session.step(frame[None]) for frame in X]
    assert proxy.lost > 2
    assert [result.step for result in results] == list(range(len(X)))
    assert_close(np.concatenate([result.output for result in results]), WANTED)


@pytest.mark.parametrize("named", [False, True])
def test_a_lost_reply_to_create_fork_or_delete_leaves_no_stray_session(client, proxy, server, named):
    before = server.context.store.live
    proxy.lose_next(b" 201 ")
    session = client.session("gru", id="named" if named else None)
    session.step(X[:3])
    proxy.lose_next(b" 201 ")
    fork = session.fork()
    assert_close(fork.step(X[3:]).output, WANTED[3:])
    assert server.context.store.live == before + 2
    proxy.lose_next(b" 204 ")
    session.delete()
    fork.delete()
    assert (proxy.lost, server.context.store.live) == (3, before)


def test_state_goes_out_and_back_and_a_session_can_be_resumed(client):
    session = client.session("gru")
    session.step(X[:4])
    state = session.state()
    assert_close(state.tensors["h"], WANTED[3])
    session.reset()
    assert_close(session.step(X[:1]).output, WANTED[:1])
    session.restore(state)
    assert_close(client.resume(session.id).step(X[4:]).output, WANTED[4:])
    assert_close(client.session("gru", state=state).step(X[4:]).output, WANTED[4:])


@both_transports
def test_errors_are_typed_and_a_refused_step_uses_no_number(client, websocket):
    session = client.session("gru", websocket=websocket)
    with pytest.raises(api.BadInput, match="'x'"):
        session.step(X[:1] * np.nan)
    assert session.step(X[:1]).step == 0
    client.resume(session.id).step(X[1:2])
    with pytest.raises(api.StepConflict) as conflict:
        session.step(X[5:6])
    assert conflict.value.details["expected"] == 2
    with pytest.raises(api.SessionExists):
        client.session("gru", id=session.id)
    client.resume(session.id).delete()
    with pytest.raises(api.UnknownSession):
        session.step(X[:1])
    with pytest.raises(api.NotStreamable):
        client.session("ahead")


@both_transports
def test_after_giving_up_the_same_step_can_be_sent_again(connect, proxy, websocket):
    session = connect(proxy.url, retry_for_s=0).session("gru", websocket=websocket)
    session.step(X[:1])
    proxy.lose_next()
    with pytest.raises(api.Unreachable):
        session.step(X[1:2])
    assert_close(session.step(X[1:2]).output, WANTED[1:2])
    assert_close(session.step(X[2:]).output, WANTED[2:])


@both_transports
def test_a_stream_outlives_a_restart_and_a_crash_that_lost_steps(connect, zoo, tmp_path, websocket):
    def start(folder):
        return serving(zoo / "gru", state_dir=tmp_path / folder, api_keys=["secret"])

    with proxied(0) as proxy:
        client = connect(proxy.url, api_key="secret")
        with start("state") as server:
            proxy.port = server.port
            sessions = stepped, read, forked = [client.session(websocket=websocket) for _ in range(3)]
            for session in sessions:
                session.step(X[:2])
            with pytest.raises(api.Unauthorized):
                connect(proxy.url, api_key="wrong").models()
        with start("state") as server:
            proxy.port = server.port
            for session in sessions:
                assert_close(session.step(X[2:4]).output, WANTED[2:4])
            server.sweep()
            shutil.copytree(tmp_path / "state", tmp_path / "as a crash left it")
            stepped.step(X[9:])
            stepped.reset()
            stepped.step(X[:4])
            for session in sessions:
                session.step(X[4:6])
        with start("as a crash left it") as server:
            proxy.port = server.port
            assert_close(stepped.step(X[6:]).output, WANTED[6:])
            assert_close(read.state().tensors["h"], WANTED[5])
            assert_close(forked.fork().step(X[6:]).output, WANTED[6:])


def test_a_full_server_is_asked_again_until_it_has_room(zoo):
    with serving(zoo / "gru", max_sessions=1) as server, proxied(server.port) as proxy, api.Client(proxy.url) as client:
        first, refused = client.session(), threading.Event()
        with api.Client(proxy.url, retry_for_s=0) as hasty, pytest.raises(api.TooManySessions):
            hasty.session()
        proxy.loses = lambda reply: b" 429 " in reply and refused.set()
        threading.Thread(target=lambda: (eventually(refused.is_set), first.delete())).start()
        with client.session() as second:
            assert second.step(X).step == 0
        assert server.context.store.live == 0


@both_transports
def test_tasks_that_share_a_session_step_in_the_order_of_their_calls(server, websocket):
    async def run():
        async with (
            api.AsyncClient(f"http://127.0.0.1:{server.port}") as client,
            await client.session("gru", websocket=websocket) as session,
        ):
            return await asyncio.gather(*(session.step(frame[None]) for frame in X))

    assert_close(np.concatenate([result.output for result in asyncio.run(run())]), WANTED)


def test_the_client_imports_nothing_of_the_server():
    check = "import sys, gruserve.client; assert not {'onnxruntime', 'fastapi', 'h5py'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@both_transports
def test_the_blocking_client_works_inside_an_event_loop_and_from_threads(server, websocket):
    async def notebook_cell(session):
        return session.step(X[:1]).step

    with api.Client(f"http://127.0.0.1:{server.port}") as client, client.session("gru", websocket=websocket) as session:
        assert asyncio.run(notebook_cell(session)) == 0
        with ThreadPoolExecutor(4) as pool:
            steps = [result.step for result in pool.map(session.step, [X[:1]] * 20)]
        assert sorted(steps) == list(range(1, 21))
